# The figures that are printed around a model's coefficients.

ZPH_SLACK <- 0.5

follow_up <- function(y) {
  c(events = sum(y[, "status"] > 0), person_time = sum(if (ncol(y) == 3) y[, "stop"] - y[, "start"] else y[, "time"]))
}

# Return 1 for each row with an event and 0 for the others, or NULL if the outcome is not of that kind.
events_of <- function(study, y) {
  if (study$family == "fine-gray") return(as.numeric(y[, "status"] == match("relapse", attr(y, "states"))))
  if (inherits(y, "Surv")) return(y[, "status"])
  if (study$family != "binomial" || grepl("hits", study$outcome)) return(NULL)
  as.numeric(if (is.factor(y)) y == "yes" else y)
}

# Record the people and the events at each level of a category, where each row is one person.
report_counts <- function(study, design, groups, ...) {
  if (study$repeated || !is.null(study$options$weights) || grepl("cbind", study$outcome)) return()
  groups <- factor(groups)
  figure(c(table(groups)), "people", ..., levels(groups))
  events <- events_of(study, design$y)
  if (!is.null(events)) figure(c(rowsum(events, groups)), "events", ..., levels(groups))
}

report_level_counts <- function(study, design) {
  for (name in names(Filter(is.factor, design$frame[-1]))) report_counts(study, design, design$frame[[name]], name)
}

report_auc <- function(study, design, fit) {
  events <- events_of(study, design$y)
  if (study$family != "binomial" || is.null(events) || !is.null(study$random) || !is.null(study$propensity %||% study$options$correlation)) return()
  risk <- round(fit$model$linear.predictors, 9)
  figure(concordance(events ~ risk)$concordance, "auc")
}

# Record R², which R works out as we do if the model has an intercept and no offset.
report_r2 <- function(study, design) {
  if (study$model != "mse" || !is.null(study$random) || "0" %in% study$terms || any(design$offset != 0)) return()
  found <- summary(with(design, lm(y ~ x, weights = w)))
  figure(c(found$r.squared, found$adj.r.squared), c("r2", "adjusted_r2"))
}

report_effective_sizes <- function(study, table) {
  if (is.null(study$propensity)) return()
  sizes <- tapply(table$weight, table$treated, function(w) sum(w)^2 / sum(w^2))
  figure(c(sizes), "effective_size", c("untreated", "treated"))
}

# The product transforms time by a smooth curve, not by Kaplan-Meier. So the root of its χ² is only near R's.
report_proportional_hazards <- function(fit) {
  root <- sqrt(cox.zph(fit$model)$table["GLOBAL", "chisq"])
  figure_between(max(root - ZPH_SLACK, 0)^2, (root + ZPH_SLACK)^2, "proportional_hazards", "(all)")
}
