"""Problems, ordering banks, prompt text and answer extraction."""
