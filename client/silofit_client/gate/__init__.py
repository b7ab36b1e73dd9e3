"""The gate through which everything leaves a site: policy, sum, mask, audit."""
