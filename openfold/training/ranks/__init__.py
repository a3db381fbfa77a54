"""The processes of a job: who starts them, where each stands, and how they talk and stop."""
