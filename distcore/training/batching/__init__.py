"""What a batch is, and what runs inside a loader. Nothing here knows a backend or the other ranks."""
