"""--mode=plan: what a study will need, on devices that need not be here."""
