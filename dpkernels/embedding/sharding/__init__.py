"""Tables spread over MPI ranks."""
