"""What a deployment will hold and move, estimated from the configuration of its model."""
