"""The supervisor is the background process that starts, restarts and stops the processes of the local stack."""
