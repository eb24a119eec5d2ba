"""The GPU back end. Most of its modules import Triton, so they are imported only once it is chosen."""
