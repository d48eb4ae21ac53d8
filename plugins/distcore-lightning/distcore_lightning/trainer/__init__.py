"""What distcore adds to a Trainer: its strategies, exact resuming, and supervision."""
