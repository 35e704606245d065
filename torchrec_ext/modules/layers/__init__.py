"""Dense layers. They import neither TorchRec nor FBGEMM, so they run wherever PyTorch does."""
