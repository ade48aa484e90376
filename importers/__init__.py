"""From the models and rows that users have to the neutral forms."""
