"""How a cohort's clipped sum is got from a Flower Grid: from one-unit nodes, or from hosts."""
