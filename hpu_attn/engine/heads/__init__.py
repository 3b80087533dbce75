"""What follows the model. `base` says what a head has to do."""
