"""Find how a loss was reduced to one number, on a framework whose graph names its operations but hides operands."""
