"""What workers share and what outlives them, in a SQL database."""
