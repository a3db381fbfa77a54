"""What turns gradients into weights, on one device, under DDP or under ZeRO."""
