# Chooses a fit's standard errors as the docs say, and works them out.

is_whole <- function(values) all(abs(values - round(values)) < 1e-9)

kind_of_errors <- function(study, design, fit) {
  asked <- study$options$errors %||% "auto"
  if (!is.null(design$cluster)) return("cluster")
  if (!is.null(study$random) || study$model %in% c("huber", "quantile")) return("classical")
  if (asked != "auto") return(asked)
  if (!is.null(study$propensity) || study$family == "fine-gray") return("hc1")
  counts_people <- study$family %in% c("binomial", "poisson", "negative-binomial", "cox", "fine-gray", "flexible", "ordinal")
  if (counts_people && !is_whole(design$w)) return("hc1")
  has_counts <- study$family == "poisson" || startsWith(study$outcome, "cbind")
  if (has_counts && is_overdispersed(fit)) "hc1" else "classical"
}

# Whether the dispersion is over 1, and some robust error is over a fifth larger than the classical one.
is_overdispersed <- function(fit) {
  dispersion <- sum(residuals(fit$model, "pearson")^2) / df.residual(fit$model)
  dispersion > 1 && any(diag(sandwich::vcovHC(fit$model, "HC1")) > 1.2^2 * diag(fit$vcov))
}

with_errors <- function(study, design, fit) {
  if (is.null(fit$vcov)) return(fit)
  fit$separated <- separated_columns(study, design, fit)
  fact("separated", length(fit$separated) > 0)
  kind <- kind_of_errors(study, design, fit)
  if (kind == "classical") return(fit)
  if (kind == "cluster") fit$df <- nlevels(design$cluster) - 1
  if (fit$df == 0) return(modifyList(fit, list(vcov = NULL, df = NULL)))
  fit$classical <- fit$vcov
  fit$vcov[] <- robust_covariance(study, design, fit, kind)
  fit
}

# Return the errors of these mixtures of the coefficients, one in each column. A robust error that is zero but for
# rounding, as when a few rows fit themselves, is unknown.
errors_of <- function(fit, mixtures) {
  variances <- function(vcov) colSums(mixtures * (vcov %*% mixtures))
  found <- variances(fit$vcov)
  ifelse(is.finite(found) & found > 1e-8 * variances(fit$classical %||% fit$vcov), sqrt(found), NaN)
}

robust_covariance <- function(study, design, fit, kind) {
  if (kind == "hc3" && max(hatvalues(fit$model)) > 1 - 1e-8) return(NaN)
  if (is.null(fit$scores)) {
    if (kind == "cluster") return(sandwich::vcovCL(fit$model, design$cluster, type = "HC1"))
    return(sandwich::vcovHC(fit$model, toupper(kind)))
  }
  bread <- fit$bread %||% fit$vcov
  scores <- rowsum(fit$scores(), design$cluster %||% seq_along(design$w))
  rows <- length(design$w)
  factor <- nrow(scores) / (nrow(scores) - 1) * (rows - 1) / (rows - length(fit$coef))
  bread %*% crossprod(scores) %*% bread * if (study$family %in% c("cox", "fine-gray", "flexible", "ordinal")) 1 else factor
}

# Return the names of the coefficients that have no finite estimate. Their classical errors are absurdly large.
separated_columns <- function(study, design, fit) {
  if (!study$family %in% c("binomial", "poisson", "negative-binomial", "cox", "fine-gray", "flexible", "ordinal")) return(NULL)
  columns <- colnames(design$x)
  usual <- diag(inverse(crossprod(cbind(design$x, if (length(fit$coef) > length(columns)) 1))))[seq_along(columns)]
  columns[which(diag(fit$vcov)[columns] > 1e6 * usual | is.na(fit$coef[columns]))]
}
