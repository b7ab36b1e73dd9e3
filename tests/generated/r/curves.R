# Survival curves and cumulative incidence. Without guards they are survfit's, and under guards they are near them.

# Under guards, a median may be off by this much of the curve or by so many of its steps, and a point by both together.
CURVE_SLACK <- 0.02
CURVE_STEPS <- 4
# With late entry, the bands of competing causes are the delta method's, and survfit's are the jackknife's.
BAND_SLACK <- 0.02

report_curves <- function(study, table) {
  formula <- reformulate(study$terms, str2lang(study$outcome))
  rows <- usable_rows(formula, table, study$strata)
  frame <- model.frame(formula, rows)
  note_small_groups(study, rows, frame)
  report_effective_sizes(study, rows)
  rows$y <- aeqSurv(model.response(frame))
  rows$group <- factor(if (ncol(frame) > 1) frame[[2]] else rep("all", nrow(rows)))
  causes <- attr(rows$y, "states") %||% "event"
  figure(c(nrow(rows), follow_up(rows$y)), c("rows", "events", "person_time"))
  for (group in levels(rows$group)) report_group(study, rows[rows$group == group, ], group, causes)
  if (nlevels(rows$group) == 1 || !is.null(study$propensity)) return()
  figure(vapply(seq_along(causes), log_rank, 0, study = study, rows = rows), "statistic", "log-rank", causes)
  if (length(causes) > 1 && ncol(rows$y) == 2) for (cause in causes) report_fine_gray_test(study, rows, cause)
}

report_group <- function(study, rows, group, causes) {
  is_competing <- length(causes) > 1
  needs_people <- is_competing || !is.null(study$propensity)
  fit <- if (needs_people) survfit(y ~ 1, rows, weights = weight, id = person) else survfit(y ~ 1, rows)
  asked <- study$options$times
  last <- max(rows$y[, ncol(rows$y) - 1])
  points <- study$stored$times[[group]]
  times <- c(points, asked[asked <= last])
  asked_places <- sprintf("at %d", which(asked <= last))
  places <- c(sprintf("point %d", seq_along(points)), asked_places)
  for (cause in seq_along(causes)) {
    curve <- curve_of(fit, if (is_competing) cause + 1)
    if (study$guarded) {
      report_near(curve, times, group, causes[cause], places)
    } else {
      report_exactly(curve, times, group, causes[cause], places, is_competing && ncol(rows$y) == 3)
      figure(vapply(asked[asked <= last], at_risk, 0, rows$y), "at_risk", group, causes[cause], asked_places)
    }
  }
  if (!is_competing) report_median(study, fit, group)
  if (is_competing || study$guarded) return()
  for (time in asked[asked <= last & asked > min(fit$time)]) {
    found <- summary(fit, rmean = time)$table
    figure(found["rmean"], "estimate", "restricted mean", group, match(time, asked))
    if (!needs_people) figure(found["se(rmean)"], "error", "restricted mean", group, match(time, asked))
  }
}

# Return the estimate and its limits at each time at which survfit has one, after those at the start.
curve_of <- function(fit, state) {
  if (is.null(state)) return(rbind(c(-Inf, 1, 1, 1), cbind(fit$time, fit$surv, fit$lower, fit$upper)))
  rbind(c(-Inf, 0, 0, 0), cbind(fit$time, fit$pstate[, state], fit$lower[, state], fit$upper[, state]))
}

rows_at <- function(curve, times) findInterval(times * (1 + 1e-9), curve[, 1])

at_risk <- function(time, y) {
  has_entered <- if (ncol(y) == 3) y[, "start"] < time * (1 - 1e-9) else TRUE
  sum(has_entered & y[, ncol(y) - 1] >= time * (1 - 1e-9))
}

report_exactly <- function(curve, times, group, cause, places, has_other_bands) {
  found <- curve[rows_at(curve, times), -1, drop = FALSE]
  figure(found[, 1], "share", group, cause, places, "estimate")
  has_limits <- found[, 1] > 0 & !is.na(found[, 2])
  limit <- if (has_other_bands) function(at, ...) figure_between(at - BAND_SLACK, at + BAND_SLACK, ...) else figure
  limit(found[has_limits, 2], "share", group, cause, places[has_limits], "low")
  limit(found[has_limits, 3], "share", group, cause, places[has_limits], "high")
}

# A guarded curve ends at its last group, so only its own points are checked.
report_near <- function(curve, times, group, cause, places) {
  is_point <- startsWith(places, "point")
  steps <- curve[!duplicated(curve[, 2]), , drop = FALSE]
  near <- function(shift) steps[pmin(pmax(rows_at(steps, times[is_point]) + shift, 1), nrow(steps)), 2]
  low <- pmin(near(-CURVE_STEPS), near(CURVE_STEPS)) - CURVE_SLACK
  high <- pmax(near(-CURVE_STEPS), near(CURVE_STEPS)) + CURVE_SLACK
  figure_between(low, high, "share", group, cause, places[is_point], "estimate")
}

report_median <- function(study, fit, group) {
  if (!study$guarded) {
    return(figure(unlist(quantile(fit, 0.5)), "time", group, "event", c("median", "median's low", "median's high")))
  }
  times <- c(fit$time[fit$n.event > 0], Inf)
  shares <- c(fit$surv[fit$n.event > 0], 0)
  first_under <- function(share) which(shares <= share)[1]
  earliest <- max(min(first_under(0.5 + CURVE_SLACK), first_under(0.5) - CURVE_STEPS), 1)
  latest <- min(max(first_under(0.5 - CURVE_SLACK), first_under(0.5) + CURVE_STEPS), length(times))
  figure_between(times[earliest], times[latest], "time", group, "event", "median")
}

# survdiff takes no late entry, so for that the test is worked out from its definition.
log_rank <- function(study, rows, cause) {
  y <- rows$y
  stop <- y[, ncol(y) - 1]
  event <- y[, "status"] == cause
  stratum <- interaction(rows[c("site", study$strata)])
  if (ncol(y) == 2) return(survdiff(Surv(stop, event) ~ rows$group + strata(stratum))$chisq)
  start <- y[, "start"]
  groups <- indicators(rows$group)
  excess <- variance <- 0
  for (row in which(event)[!duplicated(cbind(stratum, stop)[event, , drop = FALSE])]) {
    followed <- stratum == stratum[row] & start < stop[row] & stop >= stop[row]
    ending <- followed & event & stop == stop[row]
    shares <- colMeans(groups[followed, , drop = FALSE])
    excess <- excess + colSums(groups[ending, , drop = FALSE]) - sum(ending) * shares
    spread <- sum(ending) * (sum(followed) - sum(ending)) / max(sum(followed) - 1, 1)
    variance <- variance + spread * (diag(shares) - outer(shares, shares))
  }
  drop(excess %*% MASS::ginv(variance) %*% excess)
}
