"""Files and variables in, a Plan out."""
