"""The engine, compiled for devices that need not be here."""
