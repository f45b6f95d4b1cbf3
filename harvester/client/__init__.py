"""A user's side of the pool: enrolling, sending a folder, following a job, and getting its files back."""
