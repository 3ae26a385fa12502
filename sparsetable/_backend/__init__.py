"""What lies between a table and its rows: one interface, and the backend that is in one process."""
