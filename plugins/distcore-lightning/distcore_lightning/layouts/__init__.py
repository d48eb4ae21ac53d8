"""What each way of laying a model out does under a Trainer and Fabric alike: adapters over the torch guards."""
