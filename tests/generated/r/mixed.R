# Models with random effects, by lme4.

fit_mixed <- function(study, design) {
  if (study$model != "mse") fact("separated", length(separated_columns(study, design, fit_glm(study, design))) > 0)
  rows <- design$rows
  rows$group <- if (study$random[2] == "site") rows$site else factor(rows$person)
  basis <- unit_basis(design$x)
  rows[c("x", "w", "o")] <- list(design$x %*% basis, design$w, design$offset)
  rows$y <- if (is.factor(design$y)) design$y else unclass(design$y)
  model <- fit_by_lme4(study, rows)
  if (lme4::isSingular(model, 1e-3) && length(lme4::getME(model, "theta")) == 3) {  # lme4 can stop at a poorer edge
    others <- lapply(list(c(0.1, 1, 0.1), c(0.1, -1, 0.1)), function(theta) fit_by_lme4(study, rows, list(theta = theta)))
    models <- c(model, others)
    model <- models[[which.max(vapply(models, logLik, 0))]]
  }
  sds <- attr(lme4::VarCorr(model)$group, "stddev")
  figures <- c(criterion = -2 * c(logLik(model)), setNames(sds, paste0("sd\t", names(sds))))
  if (study$model == "mse") {
    figures["sd\tresidual"] <- sigma(model)
    figures["criterion"] <- figures["criterion"] - 2 * sum(log(abs(diag(basis))))  # REML's depends on the units
  }
  if (study$random[2] != "site") figures["groups"] <- nlevels(rows$group)
  # The likelihood is flat if the fit is singular, or if a site without events pushes a family's sd far out.
  is_flat <- lme4::isSingular(model, 1e-3) || isTRUE(study$stored$singular) || (study$model != "mse" && max(sds) > 4)
  fit <- fit_from(model, design, df = NA, figures = figures, is_flat = is_flat)
  if (study$model != "mse" && !is_flat) fit$vcov[] <- laplace_covariance(model)
  fit$coef[] <- basis %*% fit$coef
  fit$vcov[] <- basis %*% fit$vcov %*% t(basis)
  fit
}

fit_by_lme4 <- function(study, rows, start = NULL) {
  formula <- as.formula(sprintf("y ~ 0 + x + offset(o) + (%s | group)", study$random[1]))
  settings <- list(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-9), calc.derivs = FALSE)
  if (study$model == "mse") {
    return(lme4::lmer(formula, rows, weights = w, start = start, control = do.call(lme4::lmerControl, settings)))
  }
  control <- do.call(lme4::glmerControl, c(settings, tolPwrss = 1e-10))  # the default leaves estimates 1e-3 off
  lme4::glmer(formula, rows, study$family, weights = w, start = start, control = control)
}

# Return the covariance of the fixed effects. glmer's own can be 1% off, as it finds the groups' effects roughly.
laplace_covariance <- function(model) {
  theta <- lme4::getME(model, "theta")
  covariance <- 2 * solve(optimHess(c(theta, lme4::fixef(model)), laplace_deviance(model)))
  covariance[-seq_along(theta), -seq_along(theta)]
}

# Return the Laplace approximation to the deviance, as a function of lme4's theta and the fixed effects.
# It takes one or two random terms. With one, the second is a column of zeros.
laplace_deviance <- function(model) {
  parts <- lme4::getME(model, c("X", "y", "offset", "mmList", "flist", "theta", "u"))
  family <- family(model)
  w <- weights(model)
  group <- as.integer(parts$flist$group)
  terms <- cbind(parts$mmList[[1]], 0)[, 1:2]
  start <- cbind(matrix(as.numeric(parts$u), max(group), byrow = TRUE), 0)[, 1:2]
  function(parameters) {
    theta <- c(head(parameters, length(parts$theta)), 0, 0)
    z <- terms %*% matrix(c(theta[1:2], 0, theta[3]), 2)
    fixed <- drop(parts$X %*% tail(parameters, ncol(parts$X))) + parts$offset
    u <- start
    for (newton_step in 1:6) {
      mean <- family$linkinv(fixed + rowSums(z * u[group, ]))
      pull <- rowsum(z * w * (parts$y - mean), group) - u
      h <- rowsum(cbind(z^2, z[, 1] * z[, 2]) * w * family$variance(mean), group) + rep(c(1, 1, 0), each = nrow(u))
      determinant <- h[, 1] * h[, 2] - h[, 3]^2
      u <- u + (pull * h[, 2:1] - pull[, 2:1] * h[, 3]) / determinant
    }
    sum(family$dev.resids(parts$y, mean, w)) + sum(u^2) + sum(log(determinant))
  }
}
