# Collects the reply to one draw. The names of its figures are those of figures.py.

reply <- new.env()

start_reply <- function() {
  reply$figures <- new.env()
  reply$ranges <- new.env()
  reply$facts <- character()
}

# Record figures. NA says that the product must give none, and NaN that R does not know.
figure <- function(values, ...) {
  if (!length(values)) return()
  list2env(setNames(as.list(unname(values)), paste(..., sep = "\t"))[!is.nan(values)], reply$figures)
}

# Record the range of an approximate figure. If `high` is infinite, the product need not give the figure.
figure_between <- function(low, high, ...) {
  if (!length(low)) return()
  list2env(setNames(Map(c, unname(low), unname(high)), paste(..., sep = "\t")), reply$ranges)
}

# Record something that is true of the draw, by which a refusal can be checked.
fact <- function(name, holds = TRUE) {
  if (isTRUE(holds)) reply$facts <- union(reply$facts, name)
}

# Stop because R has no fit to compare with. Any other error is a fault in these scripts, and fails the draw.
no_fit <- function(reason, ...) stop(errorCondition(reason, class = "no_fit", ...))

# Record estimates with their errors, limits and p. With `df` NA, only the first two are known.
report_lines <- function(estimate, error, df, ..., with_p = TRUE) {
  figure(estimate, "estimate", ...)
  figure(error, "error", ...)
  if (is.na(df)) return()
  figure(estimate - qt(0.975, df) * error, "low", ...)
  figure(estimate + qt(0.975, df) * error, "high", ...)
  if (with_p) figure(2 * pt(-abs(estimate / error), df), "p", ...)
}

# Record Wald's test that these coefficients are zero: χ² if `df` is infinite, and otherwise F.
report_wald <- function(fit, columns, ...) {
  count <- length(columns)
  if (!count || is.na(fit$df) || count > fit$df || any(columns %in% fit$separated)) return()
  if (anyNA(errors_of(fit, picking(fit, columns)))) return()
  correlations <- cov2cor(fit$vcov[columns, columns, drop = FALSE])
  if (rcond(correlations) < 1e-10) return()
  z <- fit$coef[columns] / sqrt(diag(fit$vcov)[columns])
  chi <- sum(z * solve(correlations, z))
  figure(if (is.finite(fit$df)) chi / count else chi, "statistic", ...)
  figure(count, "df", ...)
  figure(pf(chi / count, count, fit$df, lower.tail = FALSE), "p", ...)
}

# Return the mixtures of the coefficients that each pick one of these.
picking <- function(fit, columns) outer(names(fit$coef), columns, "==") + 0

`%||%` <- function(value, otherwise) if (is.null(value)) otherwise else value
