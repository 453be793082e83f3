"""Tables, figures and the page as files. Nothing here knows what was measured."""
