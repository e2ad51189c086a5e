"""What runs in a child process: a worker and its jobs, and what follows a script for the doctor."""
