"""The HTTP server of ``torchrec-ext serve``. It requires the ``serve`` extra."""
