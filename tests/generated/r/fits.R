# The models that R's packages fit. Each fit gives `coef` and its classical `vcov`, with the design's columns first.

TIGHT <- glm.control(epsilon = 1e-14, maxit = 300)

fit_from <- function(model, design, ...) {
  columns <- colnames(design$x)
  vcov <- as.matrix(vcov(model))
  coef <- if (inherits(model, "merMod")) lme4::fixef(model) else c(coef(model), if (inherits(model, "polr")) model$zeta)
  names(coef)[seq_along(columns)] <- columns
  list(model = model, coef = coef, vcov = structure(vcov, dimnames = list(names(coef), names(coef))), ...)
}

residual_df <- function(design) nrow(design$x) - ncol(design$x)

fit_linear <- function(study, design) {
  model <- with(design, lm(y ~ 0 + x, weights = w, offset = offset))
  fit_from(model, design, df = residual_df(design), figures = c(sigma = sigma(model)))
}

fit_glm <- function(study, design) {
  is_tweedie <- study$family == "tweedie"
  family <- if (is_tweedie) statmod::tweedie(study$options$power, 0) else get(sub("gamma", "Gamma", study$family))(link = study$link)
  model <- converged_glm(design, family)
  is_scaled <- study$family %in% c("gaussian", "gamma", "tweedie")
  has_aic <- all(design$w == round(design$w)) && !(grepl("cbind", study$outcome) && !is.null(study$options$weights))
  figures <- c(deviance = deviance(model), aic = if (has_aic) AIC(model))
  fit_from(model, design, df = if (is_scaled) residual_df(design) else Inf, family = family, figures = figures)
}

# Fit by glm from a constant mean. Its test of convergence is on the deviance, so it is restarted until it stays put.
converged_glm <- function(design, family) {
  y <- design$y
  mean <- if (is.matrix(y)) sum(y[, 1]) / sum(y) else mean(if (is.factor(y)) y == "yes" else y)
  start <- qr.coef(qr(design$x, tol = 1e-12), family$linkfun(mean) - design$offset)
  if (is.logical(y) || inherits(y, "AsIs")) y <- as.numeric(y)
  for (attempt in 1:30) {
    model <- glm(y ~ 0 + design$x, family, weights = design$w, offset = design$offset, start = start, control = TIGHT)
    errors <- sqrt(diag(vcov(model)))
    has_settled <- all(abs(coef(model) - start) < 1e-9 * errors)
    start <- coef(model)
    if (has_settled || !model$converged) break
  }
  is_bounded <- paste(family$family, family$link) %in% c("binomial log", "poisson identity")
  edge <- if (family$family == "binomial") max(fitted(model)) > 1 - 1e-4 else min(fitted(model)) < 1e-4
  fact("at the boundary", is_bounded && edge)
  if (model$converged && !(is_bounded && edge)) return(model)
  no_fit("glm found no inner maximum", deviance = deviance(model))
}

# Fit as MASS::glm.nb does, by turns of glm and of the best theta, but to a tighter tolerance.
fit_negative_binomial <- function(study, design) {
  poisson <- converged_glm(design, poisson())
  if (sum(design$w * ((design$y - fitted(poisson))^2 - design$y)) <= 0) {
    return(fit_from(poisson, design, df = Inf, family = poisson()))
  }
  model <- with(design, MASS::glm.nb(y ~ 0 + x + offset(offset), weights = w, control = glm.control(1e-12, 100)))
  theta <- model$theta
  error <- attr(MASS::theta.ml(design$y, fitted(model), weights = design$w, limit = 100, eps = 1e-10), "SE")
  model <- converged_glm(design, MASS::negative.binomial(theta))
  class(model) <- c("negbin", class(model))
  model[c("theta", "SE.theta", "twologlik")] <- list(theta, error, -model$aic + 2 * model$rank)
  figures <- c(deviance = deviance(model), "estimate\ttheta" = theta, "error\ttheta" = error)
  fit_from(model, design, df = Inf, family = poisson(), figures = figures)
}

fit_multinomial <- function(study, design) {
  y <- factor(design$y)
  basis <- unit_basis(design$x)
  x <- design$x %*% basis
  model <- nnet::multinom(y ~ 0 + x, weights = design$w, Hess = TRUE, reltol = 1e-16, abstol = 0, maxit = 5000, trace = FALSE)
  to_data <- diag(nlevels(y) - 1) %x% basis
  fact("separated", rcond(model$Hessian) < 1e-6)
  if (rcond(model$Hessian) < 1e-6) no_fit("a class is separated")
  names <- paste(rep(levels(y)[-1], each = ncol(x)), colnames(design$x), sep = ":")
  list(
    coef = setNames(drop(to_data %*% c(t(coef(model)))), names),
    vcov = structure(to_data %*% solve(model$Hessian) %*% t(to_data), dimnames = list(names, names)),
    df = Inf, classes = levels(y)[-1], figures = c(deviance = deviance(model), aic = AIC(model))
  )
}

fit_cox <- function(study, design) {
  control <- coxph.control(eps = 1e-12, toler.chol = 1e-13, iter.max = 60)
  theta <- 2 * study$options$l2 * sum(design$w)
  formula <- if (length(theta)) y ~ ridge(x, theta = theta, scale = FALSE) else y ~ x
  formula <- update(formula, . ~ . + offset(offset) + strata(stratum))
  environment(formula) <- list2env(design)
  model <- coxph(formula, weights = w, robust = FALSE, control = control, x = TRUE, model = TRUE)
  fact("a term is constant within strata", anyNA(coef(model)))
  figures <- c(log_likelihood = model$loglik[2], follow_up(design$y))
  if (is.null(study$propensity)) {
    risk <- round(model$linear.predictors, 9)  # poly() gives equal values slightly different columns
    person <- if (study$repeated || is.null(design$cluster) || study$options$cluster == "site") design$rows$person else design$cluster
    found <- with(design, concordance(y ~ risk + strata(stratum), reverse = TRUE, cluster = person))
    figures[c("concordance", "concordance_error")] <- c(found$concordance, sqrt(found$var))
  }
  if (length(theta)) {
    figure(sqrt(diag(vcov(model))), "spread", "coefficient", colnames(design$x))
    return(list(coef = setNames(coef(model), colnames(design$x)), figures = figures))
  }
  scores <- function() cbind(residuals(model, "score", weighted = TRUE))
  fit_from(model, design, df = Inf, figures = figures, scores = scores)
}

fit_fine_gray <- function(study, design) {
  people <- data.frame(stop = design$rows$stop, cause = design$rows$cause, stratum = design$stratum, id = seq_along(design$w))
  # finegray fails in a stratum without the event, and such a stratum adds nothing.
  people <- droplevels(people[people$stratum %in% people$stratum[people$cause == "relapse"], ], except = "cause")
  split <- do.call(rbind, lapply(split(people, people$stratum), function(own) {
    finegray(Surv(stop, cause) ~ id, own, etype = "relapse")
  }))
  x <- design$x[split$id, , drop = FALSE]
  model <- coxph(
    Surv(fgstart, fgstop, fgstatus) ~ x + offset(design$offset[id]) + strata(design$stratum[id]), split,
    weights = fgwt * design$w[id], robust = FALSE, x = TRUE, model = TRUE,
    control = coxph.control(eps = 1e-12, toler.chol = 1e-13, iter.max = 60, timefix = FALSE)
  )
  fact("a term is constant within strata", anyNA(coef(model)))
  scores <- function() {
    of_rows <- cbind(residuals(model, "score", weighted = TRUE))
    rowsum(rbind(of_rows, 0 * design$x), c(split$id, seq_along(design$w)))
  }
  fit_from(model, design, df = Inf, figures = c(events = sum(design$rows$cause == "relapse")), scores = scores)
}

# Absolute error may have many minima. If the stored estimates are one of them, they are the right ones.
fit_absolute <- function(study, design) {
  y <- design$y - design$offset
  coef <- setNames(coef(quantreg::rq(y ~ 0 + design$x, weights = design$w)), colnames(design$x))
  stored <- unlist(study$stored$estimates)[plain_names(names(coef))]
  loss <- function(coef) sum(design$w * abs(y - design$x %*% coef))
  if (length(stored) && isTRUE(loss(stored) <= loss(coef) * (1 + 1e-6))) coef[] <- stored
  list(coef = coef)
}

plain_names <- function(names) {
  bare <- gsub("factor\\((\\w+)\\)", "\\1", gsub("[ =]", "", tolower(names)))
  vapply(strsplit(bare, ":"), function(parts) paste(sort(parts, method = "radix"), collapse = ":"), "")
}

# Return the matrix that makes the columns of x orthogonal and of unit size, as general optimisers need them.
unit_basis <- function(x) backsolve(qr.R(qr(x, tol = 1e-12)), diag(ncol(x))) * sqrt(nrow(x))
