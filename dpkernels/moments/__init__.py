"""Functions of means and variances, which are compiled or take their rules from other ops."""
