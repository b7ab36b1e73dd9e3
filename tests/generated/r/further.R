# Rates, and the fits and tests that some options add to a model.

# Return each row's time at risk and its event in each band, with a column for each.
in_bands <- function(study, y) {
  edges <- c(unique(c(0, study$options$bands)), Inf)
  stop <- y[, ncol(y) - 1]
  start <- if (ncol(y) == 3) y[, "start"] else 0 * stop
  bands <- seq_len(length(edges) - 1)
  list(
    from = edges[bands],
    time = sapply(bands, function(band) pmax(pmin(stop, edges[band + 1]) - pmax(start, edges[band]), 0)),
    events = y[, "status"] * outer(findInterval(stop, edges, left.open = TRUE, all.inside = TRUE), bands, "==")
  )
}

note_small_bands <- function(study, rows, y, group) {
  bands <- in_bands(study, y)
  fact("an empty period", any(colSums(bands$events) == 0))
  cells <- cbind(bands$events, bands$time) > 0
  for (level in c(split(seq_along(group), group), list(seq_along(group)))) for (cell in seq_len(ncol(cells))) {
    own <- intersect(level, which(cells[, cell]))
    counts <- tapply(rows$person[own], rows$site[own], function(each) length(unique(each)), default = 0)
    fact("few in a band", is_too_few(rbind(counts)) || (study$blurred && sum(counts) - max(counts) < 30))
  }
}

report_rates <- function(study, table) {
  formula <- reformulate(study$terms, str2lang(study$outcome))
  rows <- usable_rows(formula, table)
  frame <- model.frame(formula, rows)
  note_small_groups(study, rows, frame)
  figure(nrow(rows), "rows")
  y <- aeqSurv(model.response(frame))
  group <- factor(if (ncol(frame) > 1) frame[[2]] else rep("all", nrow(rows)))
  note_small_bands(study, rows, y, group)
  start <- if (ncol(y) == 3) y[, "start"] else 0 * y[, 1]
  from <- unique(c(0, study$options$bands))
  found <- pyears(Surv(y[, ncol(y) - 1] - start, y[, "status"]) ~ tcut(start, c(-1, from[-1], 1e9)) + group, scale = 1)
  events <- rbind(matrix(found$event, length(from)), colSums(matrix(found$event, length(from))))
  time <- rbind(matrix(found$pyears, length(from)), colSums(matrix(found$pyears, length(from))))
  for (cell in which(time > 0 & (length(from) > 1 | row(time) > 1))) {
    name <- paste(levels(group)[col(time)[cell]], c(seq_along(from), "total")[row(time)[cell]], sep = "\t")
    figure(events[cell], "events", "rate", name)
    figure(time[cell], "person_time", name)
    limits <- poisson.test(events[cell], time[cell] / 1000)$conf.int
    figure(c(1000 * events[cell] / time[cell], limits), c("estimate", "low", "high"), "rate", name)
  }
}

report_periods <- function(study, design) {
  bands <- in_bands(study, design$y)
  if (any(rowsum(bands$events, design$rows$arm) == 0)) return()
  cell <- which(bands$time > 0 | bands$events > 0, arr.ind = TRUE)
  row <- cell[, 1]
  stop <- pmin(design$y[row, ncol(design$y) - 1], c(bands$from[-1], Inf)[cell[, 2]])
  start <- pmax(if (ncol(design$y) == 3) design$y[row, "start"] else -1, c(-1, bands$from[-1])[cell[, 2]])
  if (any(stop - start < 1e-6)) return()  # a time that is a cut but for its rounding
  is_arm <- startsWith(colnames(design$x), "arm")
  own <- seq_along(bands$from)
  x <- cbind(outer(cell[, 2], own, "==") * design$x[row, is_arm], design$x[row, !is_arm, drop = FALSE])
  colnames(x)[own] <- own
  split <- list(
    y = Surv(start, stop, bands$events[cell]), x = x, w = design$w[row], offset = design$offset[row],
    stratum = design$stratum[row], rows = design$rows[row, ], cluster = design$cluster[row] %||% NULL
  )
  fit <- fit_cox(modifyList(study, list(propensity = "")), split)
  if (length(separated_columns(study, split, fit))) return()
  kind <- kind_of_errors(study, design, fit)
  if (kind != "classical") fit$vcov[] <- fit$vcov %*% crossprod(rowsum(fit$scores(), split$cluster %||% row)) %*% fit$vcov
  report_lines(fit$coef[own], sqrt(diag(fit$vcov))[own], NA, "period", own)
}

report_each_alone <- function(study, design) {
  for (term in study$terms) {
    alone <- modifyList(study, list(terms = term))
    own <- design_of(alone, design$rows)
    fit <- fit_model(alone, own)
    columns <- setdiff(intersect(names(attr(own$all_columns, "term")), colnames(own$x)), fit$separated)
    if (!is.null(fit$vcov)) report_lines(fit$coef[columns], errors_of(fit, picking(fit, columns)), NA, "alone", columns)
  }
}

# geeglm needs each cluster's rows together. It has no test of convergence that suits separation.
fit_gee <- function(study, design, independent) {
  independent$separated <- separated_columns(study, design, independent)
  fact("separated", length(independent$separated) > 0)
  if (length(independent$separated)) no_fit("there is separation")
  order <- order(design$cluster)
  y <- if (is.factor(design$y)) design$y == "yes" else design$y
  y <- as.numeric(y)[order]
  x <- design$x[order, , drop = FALSE]
  family <- independent$family %||% gaussian()
  found <- geepack::geese.fit(
    x, y, as.integer(design$cluster)[order], offset = design$offset[order], family = family, corstr = "exchangeable",
    b = independent$coef, control = geepack::geese.control(epsilon = 1e-11, maxit = 200)
  )
  if (found$error != 0) no_fit("geeglm did not converge")
  names <- colnames(design$x)
  list(
    coef = setNames(found$beta, names), vcov = structure(found$vbeta, dimnames = list(names, names)), df = Inf,
    family = family, figures = c(correlation = unname(found$alpha), scale = unname(found$gamma))
  )
}

# The score test that every slope is the same at all the thresholds, from the chances' own derivatives.
report_proportional_odds <- function(study, design, fit) {
  if (kind_of_errors(study, design, fit) != "classical" || length(fit$separated)) return()
  y <- as.integer(factor(design$y))
  cuts <- seq_len(max(y) - 1)
  x <- design$x
  slopes <- scale(x[, !startsWith(colnames(x), "(Intercept"), drop = FALSE])
  ends <- outer(-drop(x %*% fit$coef[seq_len(ncol(x))]) - design$offset, fit$coef[-seq_len(ncol(x))], "+")
  rising <- lapply(cuts, function(cut) {
    dlogis(ends[, cut]) * cbind(scale(x), outer(y^0, cuts == cut), rbind(cuts[-1] == cut) %x% slopes)
  })
  rising <- c(list(0 * rising[[1]]), rising, list(0 * rising[[1]]))
  chances <- cbind(plogis(ends), 1) - cbind(0, plogis(ends))
  score <- information <- 0
  for (level in seq_len(max(y))) {
    change <- rising[[level + 1]] - rising[[level]]
    score <- score + colSums(change * design$w * (y == level) / chances[, level])
    information <- information + crossprod(change, change * design$w / chances[, level])
  }
  figure(drop(score %*% inverse(information) %*% score), "statistic", "proportional odds")
}

report_fine_gray_test <- function(study, rows, cause) {
  rows$id <- seq_len(nrow(rows))
  rows$time <- rows$y[, "time"]
  rows$stratum <- interaction(rows[c("site", study$strata)])
  with_the_cause <- Filter(function(own) cause %in% own$cause, split(rows, rows$stratum))
  split <- do.call(rbind, lapply(with_the_cause, function(own) finegray(Surv(time, cause) ~ id, own, etype = cause)))
  fit <- coxph(
    Surv(fgstart, fgstop, fgstatus) ~ rows$group[id] + strata(rows$stratum[id]), split, weights = fgwt, cluster = id,
    control = coxph.control(timefix = FALSE)
  )
  figure(drop(fit$rscore), "statistic", "fine-gray", cause)
}
