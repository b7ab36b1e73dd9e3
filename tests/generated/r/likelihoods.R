# The models that R's packages lack, or fit only roughly. Each is written from its definition in the docs.

# Minimise by Newton's method with step halving. `at(coef)` gives the value, each row's gradient, and the Hessian.
minimise <- function(at, coef) {
  here <- at(coef)
  for (iteration in 1:300) {
    gradient <- colSums(here$scores)
    step <- drop(inverse(here$hessian + diag(1e-13 * diag(here$hessian) + 1e-30, length(coef))) %*% gradient)
    if (sum(step * gradient) < 0) step <- -step
    decrease <- sum(step * gradient)
    for (halving in 0:200) {
      there <- at(coef - step)
      if (isTRUE(there$value <= here$value + 1e-13 * abs(here$value))) break
      step <- step / 2
    }
    coef <- coef - step
    here <- there
    if (decrease < 1e-13) return(c(here, list(coef = coef)))
  }
  no_fit("Newton's method did not converge")
}

inverse <- function(matrix) {
  sizes <- outer(sqrt(abs(diag(matrix))), sqrt(abs(diag(matrix))))
  solve(matrix / sizes, tol = 0) / sizes
}

likelihood_fit <- function(found, design, ...) {
  names <- c(colnames(design$x), paste("baseline", seq_len(length(found$coef) - ncol(design$x))))
  vcov <- structure(inverse(found$hessian), dimnames = list(names, names))
  list(coef = setNames(found$coef, names), vcov = vcov, df = Inf, scores = function() found$scores, ...)
}

# Minimise a loss of the residual u, which is given with its first two derivatives.
fit_of_residuals <- function(design, loss, slope, curvature, start = NULL) {
  x <- design$x
  w <- design$w
  y <- design$y - design$offset
  at <- function(coef) {
    u <- drop(y - x %*% coef)
    list(value = sum(w * loss(u)), scores = -x * w * slope(u), hessian = crossprod(x, x * w * curvature(u)), u = u)
  }
  minimise(at, start %||% lm.wfit(x, y, w, tol = 1e-12)$coefficients)
}

# Huber's loss at the stored δ, with the errors that statsmodels calls H1.
fit_huber <- function(study, design) {
  delta <- study$options$delta %||% study$stored$scale %||% stop("there is no stored scale")
  psi <- function(u) pmax(-delta, pmin(delta, u))
  found <- fit_of_residuals(design, function(u) psi(u) * (u - psi(u) / 2), psi, function(u) (abs(u) < delta) + 1e-9)
  is_inner <- abs(found$u) < delta
  if (qr(design$x[is_inner, ], tol = 1e-9)$rank < ncol(design$x)) no_fit("Huber's loss has many minima")
  if (is.null(study$options$delta) && all(design$w == 1)) {
    near_the_median <- quantile(abs(found$u), if (study$guarded) c(0.45, 0.55) else c(0.49, 0.51), type = 1)
    figure_between(near_the_median[1] * 1.345 / 0.6745 * 0.999, near_the_median[2] * 1.345 / 0.6745 * 1.001, "delta")
  }
  if (any(design$w != 1)) return(list(coef = found$coef))
  share <- mean(is_inner)
  k <- 1 + ncol(design$x) / nrow(design$x) * (1 - share) / share
  vcov <- k^2 * sum(psi(found$u)^2) / residual_df(design) / share^2 * inverse(crossprod(design$x))
  list(coef = found$coef, vcov = vcov, df = residual_df(design))
}

# The check loss, smoothed by a logistic kernel of the stored scale, with Hendricks and Koenker's errors.
fit_quantile <- function(study, design) {
  h <- study$stored$scale %||% stop("there is no stored scale")
  x <- design$x
  fit_at <- function(tau) {
    start <- coef(quantreg::rq(design$y - design$offset ~ 0 + x, tau, weights = design$w))
    fit_of_residuals(
      design,
      function(u) tau * u - h * plogis(u / h, log.p = TRUE),
      function(u) tau - plogis(-u / h),
      function(u) dlogis(u / h) / h + 1e-12,
      setNames(start, colnames(x))
    )
  }
  tau <- study$options$quantile
  found <- fit_at(tau)
  reach <- quantreg::bandwidth.rq(tau, nrow(x))
  while (reach >= min(tau, 1 - tau)) reach <- reach / 2
  sparsity <- drop(x %*% (fit_at(tau + reach)$coef - fit_at(tau - reach)$coef)) / (2 * reach)
  # Where the two quantiles nearly meet, quantreg lets one row take over. The product gives the gap a floor instead.
  sparsity <- pmax(sparsity, sqrt(weighted.mean(sparsity^2, design$w)) / 4, h)
  bread <- inverse(crossprod(x, x * design$w / sparsity))
  vcov <- tau * (1 - tau) * bread %*% crossprod(x * design$w) %*% bread
  list(coef = found$coef, vcov = vcov, bread = bread, df = residual_df(design), scores = function() found$scores)
}

# The proportional odds model. MASS::polr has only a numerical Hessian, so it just confirms the deviance.
fit_ordinal <- function(study, design) {
  y <- factor(design$y)
  w <- design$w
  cuts <- seq_len(nlevels(y) - 1)
  upper <- cbind(-design$x, outer(as.integer(y), cuts, "=="))
  lower <- cbind(-design$x, outer(as.integer(y) - 1, cuts, "=="))
  at <- function(coef) {
    above <- ifelse(as.integer(y) == nlevels(y), Inf, drop(upper %*% coef) - design$offset)
    below <- ifelse(as.integer(y) == 1, -Inf, drop(lower %*% coef) - design$offset)
    p <- plogis(above) - plogis(below)
    scores <- (upper * dlogis(above) - lower * dlogis(below)) / p
    bend <- function(z, at) crossprod(z, z * w * dlogis(at) * (1 - 2 * plogis(at)) / p)
    hessian <- crossprod(scores, scores * w) - bend(upper, above) + bend(lower, below)
    list(value = -sum(w * log(p)), scores = -scores * w, hessian = hessian)
  }
  found <- minimise(at, c(numeric(ncol(design$x)), qlogis(cumsum(table(y))[cuts] / length(y))))
  check_against_polr(found, design, y)
  likelihood_fit(found, design, figures = c(log_likelihood = -found$value))
}

check_against_polr <- function(found, design, y) {
  centred <- scale(design$x, scale = FALSE)
  x <- centred %*% unit_basis(centred)
  start <- c(numeric(ncol(x)), seq_len(nlevels(y) - 1) - 2)
  polr <- MASS::polr(y ~ x + offset(design$offset), weights = design$w, start = start, control = list(reltol = 1e-12))
  stopifnot(abs(deviance(polr) - 2 * found$value) < 1e-2)
}

# Royston and Parmar's model at the stored knots: the log cumulative hazard is a natural spline in log time, plus xβ.
fit_flexible <- function(study, design) {
  y <- design$y
  w <- design$w
  event <- y[, "status"]
  knots <- log(study$stored$knots %||% stop("there are no stored knots"))
  stop <- y[, ncol(y) - 1]
  start <- if (ncol(y) == 3) y[, "start"] else 0 * stop
  at_stop <- cbind(design$x, spline_in_log_time(stop, knots))
  at_start <- cbind(design$x, spline_in_log_time(ifelse(start > 0, start, 1), knots))
  rising <- cbind(0 * design$x, spline_in_log_time(stop, knots, slope = TRUE))
  at <- function(coef) {
    leaving <- exp(drop(at_stop %*% coef) + design$offset)
    entering <- (start > 0) * exp(drop(at_start %*% coef) + design$offset)
    slope <- ifelse(event > 0, drop(rising %*% coef), 1)
    list(
      value = sum(w * (leaving - entering - event * log(leaving * slope / stop))),
      scores = w * (at_stop * (leaving - event) - at_start * entering - rising * event / slope),
      hessian = crossprod(at_stop, at_stop * w * leaving) - crossprod(at_start, at_start * w * entering) +
        crossprod(rising, rising * w * event / slope^2)
    )
  }
  constant_hazard <- c(log(sum(event) / sum(stop - start)), 1, numeric(length(knots) - 2))
  found <- minimise(at, c(numeric(ncol(design$x)), constant_hazard))
  likelihood_fit(found, design, knots = knots, figures = c(log_likelihood = -found$value, follow_up(y)))
}

# Return Royston and Parmar's basis of a natural cubic spline, or its derivative in log time.
spline_in_log_time <- function(times, knots, slope = FALSE) {
  u <- log(times)
  ends <- range(knots)
  cube <- function(knot) if (slope) 3 * pmax(u - knot, 0)^2 else pmax(u - knot, 0)^3
  bent <- vapply(knots[-c(1, length(knots))], function(knot) {
    share <- (ends[2] - knot) / diff(ends)
    cube(knot) - share * cube(ends[1]) - (1 - share) * cube(ends[2])
  }, u)
  cbind(if (slope) cbind(0 * u, 1) else cbind(1, u), matrix(bent, length(u)))
}
