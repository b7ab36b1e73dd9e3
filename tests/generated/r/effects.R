# What a model says of its exposure: standardised means, and the effect in each subgroup.

gives_means <- function(study) {
  if (is.null(study$random)) !study$family %in% c("cox", "fine-gray", "ordinal", "quantile", "huber") else study$model == "mse"
}

exposure_levels <- function(study, design) {
  values <- design$frame[[study$options$exposure]]
  if (is.factor(values)) levels(values) else sort(unique(unclass(values)))
}

# Return all the columns of the design as if every row had this level of the exposure.
columns_if <- function(study, design, level) {
  frame <- design$frame
  values <- frame[[study$options$exposure]]
  if (is.logical(values)) values <- factor(values, c(FALSE, TRUE))
  frame[[study$options$exposure]] <- replace(values, TRUE, level)
  columns_of(study, design, frame)
}

# Whether these rows of all the columns are mixtures of the rows that were seen, so that the model can predict them.
is_estimable <- function(study, design, rows) {
  seen <- design$all_columns
  if (study$family %in% c("cox", "fine-gray")) seen <- qr.resid(qr(indicators(design$stratum)), seen)
  sizes <- sqrt(colSums(design$all_columns^2)) + 1e-9
  parts <- svd(t(t(seen) / sizes))
  unseen <- parts$v[, parts$d < 1e-9, drop = FALSE]
  all(abs(rows %*% (unseen / sizes)) < 1e-7 * max(1, abs(unseen / sizes) * 1e-3))
}

# Return the mean prediction if everybody had this level, and then its gradient in the coefficients.
standardised <- function(study, design, fit, level) {
  x <- columns_if(study, design, level)
  fact("an exposure cannot be predicted", !is_estimable(study, design, x))
  x <- x[, colnames(design$x), drop = FALSE]
  w <- design$w * if (is.matrix(design$y) && study$family == "binomial") rowSums(design$y) else 1
  link <- fit$family %||% gaussian()
  if (study$family == "flexible") {
    x <- cbind(x, spline_in_log_time(rep(study$options$at, nrow(x)), fit$knots))
    w <- w * !duplicated(design$rows$person)
    link <- make.link("cloglog")
  }
  eta <- drop(x %*% fit$coef) + design$offset
  c(sum(w * link$linkinv(eta)), colSums(x * w * link$mu.eta(eta))) / sum(w)
}

report_means <- function(study, design, fit) {
  levels <- exposure_levels(study, design)
  found <- vapply(levels, function(level) standardised(study, design, fit, level), c(0, fit$coef))
  if (length(fit$separated) || "an exposure cannot be predicted" %in% reply$facts) return()
  means <- found[1, ]
  gradients <- found[-1, , drop = FALSE]
  contrast_of <- function(gradients) errors_of(fit, gradients[, -1, drop = FALSE] - gradients[, 1])
  if (study$outcome == "log(y)") return(report_ratios(means[-1] - means[1], contrast_of(gradients), fit$df, levels[-1]))
  report_levels(study, means, errors_of(fit, gradients), fit$df, levels)
  report_lines(means[-1] - means[1], contrast_of(gradients), fit$df, "difference", levels[-1], with_p = FALSE)
  if (all(means > 0)) report_ratios(log(means[-1] / means[1]), contrast_of(t(t(gradients) / means)), fit$df, levels[-1])
}

# A risk's interval is worked out on the logit scale, and that of any other mean with a log link on the log scale.
report_levels <- function(study, means, errors, df, levels) {
  report_lines(means, errors, NA, "mean", levels)
  if (is.na(df)) return()
  is_risk <- study$family %in% c("binomial", "flexible")
  link <- make.link(if (is_risk) "logit" else if (study$link == "log") "log" else "identity")
  reach <- qt(0.975, df) * errors / link$mu.eta(link$linkfun(means))
  figure(link$linkinv(link$linkfun(means) - reach), "low", "mean", levels)
  figure(link$linkinv(link$linkfun(means) + reach), "high", "mean", levels)
}

report_ratios <- function(logs, errors, df, levels) {
  figure(exp(logs), "estimate", "ratio", levels)
  if (is.na(df)) return()
  figure(exp(logs - qt(0.975, df) * errors), "low", "ratio", levels)
  figure(exp(logs + qt(0.975, df) * errors), "high", "ratio", levels)
}

# Fit the model again with the variable's interaction with the exposure.
report_subgroups <- function(study, table, variable) {
  exposure <- study$options$exposure
  main_rows <- nrow(design_of(study, table)$x)
  study$terms <- c(study$terms, variable, paste0(exposure, ":", variable))
  design <- design_of(study, table)
  # This model finds a scale of its own, and on other rows knots of its own. Only the main model's are stored.
  has_own_scale <- !is.null(study$stored$scale) && is.null(study$options$delta)
  study$is_rough <- has_own_scale || (study$family == "flexible" && nrow(design$x) != main_rows)
  if (study$family == "huber") study$options$delta <- study$options$delta %||% study$stored$scale
  fit <- fit_model(study, design)
  if (isTRUE(fit$is_flat)) return()
  term <- attr(design$all_columns, "term")
  crossed <- names(term)[term %in% paste(c(exposure, variable), c(variable, exposure), sep = ":")]
  if (!study$is_rough) report_wald(fit, intersect(crossed, colnames(design$x)), "interaction", variable)
  groups <- design$frame[[variable]]
  report_counts(study, design, groups, "subgroup", variable)
  levels <- exposure_levels(study, design)
  for (level in levels[-1]) {
    contrasts <- columns_if(study, design, level) - columns_if(study, design, levels[1])
    name <- if (is.numeric(level)) exposure else paste0(exposure, level)
    for (row in which(!duplicated(groups))) {
      report_contrast(study, design, fit, contrasts[row, ], "subgroup", variable, groups[row], name)
    }
  }
}

report_contrast <- function(study, design, fit, contrast, ...) {
  if (!is_estimable(study, design, rbind(contrast))) return(figure(NA, "estimate", ...))
  columns <- intersect(colnames(design$x), names(contrast)[contrast != 0])
  if (any(columns %in% fit$separated)) return()
  error <- errors_of(fit, picking(fit, columns) %*% contrast[columns])
  estimate <- sum(contrast[columns] * fit$coef[columns])
  if (!isTRUE(study$is_rough)) return(report_lines(estimate, error, NA, ...))
  if (is.na(error)) return()
  figure_between(estimate - 0.05 * error, estimate + 0.05 * error, "estimate", ...)
  figure_between(0.95 * error, 1.05 * error, "error", ...)
}
