# Fits a drawn model and reports its figures.

# Every model that the product registers needs a line here.
FITS <- list(
  "mse" = fit_linear,
  "huber" = fit_huber,
  "mae" = fit_absolute,
  "quantile" = fit_quantile,
  "gaussian-log" = fit_glm,
  "gaussian-inverse" = fit_glm,
  "binomial-logit" = fit_glm,
  "binomial-probit" = fit_glm,
  "binomial-log" = fit_glm,
  "poisson-log" = fit_glm,
  "poisson-identity" = fit_glm,
  "negative-binomial-log" = fit_negative_binomial,
  "gamma-inverse" = fit_glm,
  "gamma-log" = fit_glm,
  "gamma-identity" = fit_glm,
  "tweedie-log" = fit_glm,
  "ordinal-logit" = fit_ordinal,
  "multinomial-logit" = fit_multinomial,
  "cox-log" = fit_cox,
  "fine-gray-log" = fit_fine_gray,
  "flexible-log" = fit_flexible
)

fit_model <- function(study, design) {
  fit <- if (is.null(study$random)) FITS[[study$model]] else fit_mixed
  if (!is.null(study$options$correlation)) return(fit_gee(study, design, fit(study, design)))
  with_errors(study, design, fit(study, design))
}

report_model <- function(study, table) {
  design <- design_of(study, table)
  figure(nrow(design$rows), "rows")
  if (!is.null(study$options$bands)) note_small_bands(study, design$rows, design$y, design$rows$arm)
  report_effective_sizes(study, design$rows)
  if (study$family == "multinomial") return(report_classes(design, FITS[[study$model]](study, design)))
  fit <- withCallingHandlers(fit_model(study, design), no_fit = report_highest_deviance)
  if (isTRUE(fit$is_flat)) return(figure(fit$figures["criterion"], "criterion"))
  if (study$family == "cox" && study$streamed) fit$figures <- fit$figures[!startsWith(names(fit$figures), "concordance")]
  if (is.null(fit$vcov)) fit$figures <- fit$figures[names(fit$figures) != "sigma"]  # it comes with the errors
  figure(fit$figures, names(fit$figures))
  report_coefficients(study, design, fit)
  report_level_counts(study, design)
  report_auc(study, design, fit)
  if (study$family == "cox" && !is.null(fit$vcov) && !length(fit$separated)) report_proportional_hazards(fit)
  if (is.null(fit$vcov)) return()
  if (is.null(study$options$correlation)) report_r2(study, design)
  report_joint_tests(design, fit)
  if (study$family == "ordinal") report_thresholds(design, fit)
  if (study$family == "ordinal") report_proportional_odds(study, design, fit)
  if (!is.null(study$options$exposure) && gives_means(study)) report_means(study, design, fit)
  if (!is.null(study$options$bands)) report_periods(study, design)
  if (isTRUE(study$options$univariable)) report_each_alone(study, design)
  for (variable in study$options$subgroups) report_subgroups(study, table, variable)
}

# Where glm stops short of the best fit, the product's fit must still be as good as glm's.
report_highest_deviance <- function(stopped) {
  if (!is.null(stopped$deviance)) figure_between(0, stopped$deviance * (1 + 1e-4), "deviance")
}

report_coefficients <- function(study, design, fit) {
  if (length(fit$separated) && study$family %in% c("flexible", "ordinal")) {
    # The sites are then compared with the mean of the finite ones, which is not the mean that R was given.
    others <- function(x) x[, !startsWith(colnames(x), "(Intercept"), drop = FALSE]
    design[c("x", "all_columns")] <- lapply(design[c("x", "all_columns")], others)
  }
  columns <- setdiff(colnames(design$x), fit$separated)
  errors <- if (is.null(fit$vcov)) rep(NA, length(columns)) else errors_of(fit, picking(fit, columns))
  report_lines(fit$coef[columns], errors, fit$df %||% NA, "coefficient", columns)
  lacking <- setdiff(colnames(design$all_columns), columns)
  figure(rep(NA, length(lacking)), "error", "coefficient", lacking)
}

report_classes <- function(design, fit) {
  figure(fit$figures, names(fit$figures))
  report_lines(fit$coef, sqrt(diag(fit$vcov)), Inf, "coefficient", names(fit$coef))
  term <- attr(design$all_columns, "term")
  if (length(term) > ncol(design$x)) return()
  for (label in unique(term[duplicated(term)])) {
    report_wald(fit, c(outer(fit$classes, names(term)[term == label], paste, sep = ":")), "joint", label)
  }
}

report_joint_tests <- function(design, fit) {
  term <- attr(design$all_columns, "term")
  term <- term[names(term) %in% colnames(design$x)]
  for (label in unique(term[duplicated(term)])) report_wald(fit, names(term)[term == label], "joint", label)
}

report_thresholds <- function(design, fit) {
  if (length(fit$separated)) return()
  places <- seq_along(fit$coef)[-seq_len(ncol(design$x))]
  report_lines(fit$coef[places], sqrt(diag(fit$vcov))[places], NA, "threshold", seq_along(places))
}
