"""Drop-in modules over the caller's TorchRec collections."""
