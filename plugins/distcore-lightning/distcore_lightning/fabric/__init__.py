"""What distcore adds to Fabric, where the training loop is the script's."""
