"""A run's results, in the terminal and in ``report.html``, and what its model has learned."""
