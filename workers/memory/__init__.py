"""What the model has already read: on the device, in host memory, and how each kind of model resumes from it."""
