"""The `local` executor: worker processes over shared memory."""
