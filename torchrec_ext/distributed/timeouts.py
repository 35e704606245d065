"""The launcher's default timeouts, in seconds. The torchx component reads them without PyTorch."""

# Nodes may start 15 minutes apart, for example while one of them pulls an image.
RENDEZVOUS_TIMEOUT = 20 * 60

# From SIGTERM to SIGKILL. Ranks exit as soon as they have saved, so only a hung rank waits this
# long. It is enough for a node to write and verify 640 GiB, eight full H100s, at 0.4 GiB/s.
SHUTDOWN_TIMEOUT = 60 * 60
SHUTDOWN_TIMEOUT_VARIABLE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
