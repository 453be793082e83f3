"""SNR and correlations: arrays in, numbers out."""
