"""What a run stores, and how it resumes."""
