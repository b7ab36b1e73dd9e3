# The figures of the example papers, from the pooled rows. Run: Rscript pooled.R FOLDER PAPER
# It prints a JSON object. Each figure is an estimate, and its standard error if it has one.

suppressPackageStartupMessages({
  library(survival)
  library(splines)
})
arguments <- commandArgs(trailingOnly = TRUE)
files <- Sys.glob(file.path(arguments[1], arguments[2], "*.csv"))
d <- do.call(rbind, lapply(files, function(file) cbind(read.csv(file), site = basename(file))))
tight <- coxph.control(eps = 1e-11, toler.chol = 1e-13, iter.max = 60)
found <- list()

add <- function(name, estimates, errors = NA) found[name] <<- Map(c, unname(estimates), unname(errors))
add_fit <- function(name, fit) add(paste(name, seq_along(coef(fit))), coef(fit), sqrt(diag(vcov(fit))))
cox <- function(formula, rows = d, ...) {
  do.call(coxph, list(update(formula, . ~ . + strata(site)), rows, control = tight, ...))
}
wald <- function(fit, mixtures) drop(crossprod(mixtures %*% coef(fit), solve(mixtures %*% vcov(fit) %*% t(mixtures), mixtures %*% coef(fit))))

add_each_alone <- function(name, formula, fit) {
  fits <- lapply(labels(terms(formula)), function(term) fit(update(formula, paste(". ~", term))))
  slopes <- function(values) values[names(values) != "(Intercept)"]
  estimates <- unlist(lapply(fits, function(each) slopes(coef(each))))
  errors <- unlist(lapply(fits, function(each) slopes(sqrt(diag(vcov(each))))))
  add(paste(name, "alone", seq_along(estimates)), estimates, errors)
}

add_means <- function(columns, by) {
  for (column in columns) {
    groups <- split(d[[column]], d[[by]])
    add(paste("patients", column, names(groups)), sapply(groups, mean), sapply(groups, function(x) sd(x) / sqrt(length(x))))
  }
}

add_periods <- function(name, formula, cuts) {
  rows <- survSplit(Surv(years, death) ~ ., d, cut = cuts, episode = "period")
  rows$each <- outer(rows$period, seq_len(length(cuts) + 1), "==") * (rows$hormones == "yes")
  fit <- cox(update(formula, Surv(tstart, years, death) ~ each + . - hormones), rows)
  own <- seq_len(length(cuts) + 1)
  add(paste(name, "period", own), coef(fit)[own], sqrt(diag(vcov(fit)))[own])
  add(paste(name, "periods differ"), wald(fit, cbind(diff(diag(length(own))), matrix(0, length(cuts), length(coef(fit)) - length(own)))))
}

add_rates <- function(name, length, start, event, group, cuts) {
  table <- pyears(Surv(length, event) ~ tcut(start, c(-1, cuts, 1000)) + group, scale = 1)
  bands <- outer(c(0, cuts), levels(factor(group)), function(from, level) paste(name, level, from))
  add(c(bands), c(1000 * table$event / table$pyears), c(1000 * sqrt(table$event) / table$pyears))
  add(paste(c(bands), "low"), c(1000 * mapply(function(n, t) poisson.test(n, t)$conf.int[1], table$event, table$pyears)), c(1000 * sqrt(table$event) / table$pyears))
  table
}

breast <- function() {
  d$size <<- factor(d$size, c("<=20", "20-50", ">50"))
  d$grade <<- factor(d$grade)
}

prognosis <- function() {
  breast()
  add_means(c("age", "nodes", "pgr"), "hormones")
  curves <- survfit(Surv(years, death) ~ hormones, d)
  at <- summary(curves, times = c(5, 10))
  add(paste("survival", rep(c("no", "yes"), each = 2), at$time), at$surv, at$std.err)
  for (time in c(5, 10)) {
    means <- summary(curves, rmean = time)$table
    add(paste("survival restricted", c("no", "yes"), time), means[, "rmean"], means[, "se(rmean)"])
  }
  formula <- Surv(years, death) ~ hormones + ns(age, knots = c(45, 60), Boundary.knots = c(30, 82)) + size + grade + log1p(nodes) + log1p(pgr)
  fit <- cox(formula)
  add_fit("cox", fit)
  add_each_alone("cox", formula, cox)
  add_periods("cox", formula, c(2, 5))
  add("cox concordance", concordance(fit)$concordance, sqrt(concordance(fit)$var))
  d$bends <- ns(d$age, knots = c(45, 60), Boundary.knots = c(30, 82))[, 1:2]
  straight <- cox(Surv(years, death) ~ bends + age + hormones + size + grade + log1p(nodes) + log1p(pgr), d)
  add("cox non-linearity", wald(straight, diag(length(coef(straight)))[1:2, ]))

  choice <- glm(hormones == "yes" ~ age + size + grade + log1p(nodes) + log1p(pgr), binomial, d, control = glm.control(1e-14))
  add(paste("treatment", 1:6), coef(choice)[-1], sqrt(diag(vcov(choice)))[-1])
  e <- fitted(choice)
  add_fit("matched", cox(Surv(years, death) ~ hormones, weights = pmin(e, 1 - e) / ifelse(d$hormones == "yes", e, 1 - e), robust = TRUE))

  model <- flexible(formula, d$death, "score")
  add(paste("score", seq_along(model$slopes)), model$slopes, model$errors)
  add_standardised("score", list(model), function(level) transform(d, hormones = factor(level, c("no", "yes"))), c("no", "yes"), 5)
  add_validation("at five years", 1 - exp(-model$hazard(d, 5, model$coef)), 5)
}

# Royston and Parmar's model at silofit's knots, by a general optimiser and Newton's steps.
flexible <- function(formula, event, name, of_the_others = FALSE) {
  stored <- jsonlite::read_json(file.path(arguments[1], paste0(arguments[2], "-out"), name, "model.json"), TRUE)
  knots <- log(if (of_the_others) stored$competing$baseline_knots else stored$baseline_knots)
  basis <- function(time) cbind(1, ns(log(time), knots = knots[-c(1, length(knots))], Boundary.knots = range(knots)))
  frame <- terms(model.frame(update(formula, NULL ~ .), d))
  columns <- function(rows) model.matrix(frame, rows)[, -1]
  x <- cbind(columns(d), basis(d$years))
  rising <- cbind(0 * columns(d), (basis(d$years * exp(1e-4)) - basis(d$years / exp(1e-4))) / 2e-4)
  coef <- qr.coef(qr(x), log(d$years * sum(event) / sum(d$years)))
  for (step in 1:60) {
    hazard <- drop(exp(x %*% coef))
    slope <- drop(rising %*% coef)
    information <- crossprod(x, x * hazard) + crossprod(rising, rising * event / slope^2)
    coef <- coef + drop(solve(information, colSums(x * (event - hazard) + rising * event / slope))) * min(1, step / 8)
  }
  own <- seq_len(ncol(columns(d)))
  list(
    coef = coef, vcov = solve(information), slopes = coef[own], errors = sqrt(diag(solve(information)))[own],
    hazard = function(rows, times, coef) drop(exp(outer(drop(columns(rows) %*% coef[own]), drop(basis(times) %*% coef[-own]), "+")))
  )
}

# The mean incidence and restricted mean at each level, by small steps in time, with errors by the delta method.
add_standardised <- function(name, models, rows_if, levels, time) {
  times <- time * ((1:500) / 500)^3
  lengths <- lengths(lapply(models, `[[`, "coef"))
  means <- function(coef) {
    own <- split(coef, rep(seq_along(models), lengths))
    sapply(levels, function(level) {
      hazards <- Map(function(model, coef) cbind(0, model$hazard(rows_if(level), times, coef)), models, own)
      all <- Reduce(`+`, hazards)
      survival <- exp(-all)
      before <- -ncol(all)
      leaving <- survival[, before] - survival[, -1]
      share <- (hazards[[1]][, -1] - hazards[[1]][, before]) / (all[, -1] - all[, before])
      c(mean(rowSums(leaving * share)), mean((leaving / (all[, -1] - all[, before])) %*% diff(c(0, times))))
    })
  }
  coef <- unlist(lapply(models, `[[`, "coef"))
  vcov <- as.matrix(Matrix::bdiag(lapply(models, `[[`, "vcov")))
  with_difference <- function(coef) c(t(means(coef) %*% cbind(diag(2), c(-1, 1))))
  here <- with_difference(coef)
  steps <- 1e-5 * sqrt(diag(vcov))
  gradients <- sapply(seq_along(coef), function(i) (with_difference(replace(coef, i, coef[i] + steps[i])) - here) / steps[i])
  add(paste(name, rep(c("risk", "restricted"), each = 3), c(levels, "difference")), here, sqrt(diag(gradients %*% vcov %*% t(gradients))))
}

# The figures at a time, with the weights of the pooled Kaplan-Meier curve of the censoring.
add_validation <- function(name, risk, time) {
  censoring <- survfit(Surv(years - 1e-6 * death, 1 - death) ~ 1, d)
  uncensored <- function(at) c(1, censoring$surv)[findInterval(at, censoring$time, left.open = TRUE) + 1]
  is_case <- d$death == 1 & d$years <= time
  lasted <- !is_case & d$years >= time
  w <- ifelse(is_case, 1 / uncensored(d$years), lasted / uncensored(time))
  observed <- summary(survfit(Surv(years, death) ~ 1, d), times = time)
  add(paste(name, "observed"), 1 - observed$surv, observed$std.err)
  add(paste(name, "observed_expected"), (1 - observed$surv) / mean(risk))
  add(paste(name, "brier"), mean(w * (is_case - risk)^2))
  add(paste(name, "auc"), weighted.mean(rowMeans(outer(risk[is_case], risk[lasted], ">")), w[is_case]))
  for (p in c(0.1, 0.2, 0.3, 0.5)) add(paste(name, "benefit", p), mean(w * (risk > p) * ifelse(is_case, 1, -p / (1 - p))))
}

revision <- function() {
  breast()
  formula <- Surv(years, death) ~ hormones + age + size + grade + log1p(nodes) + log1p(pgr)
  add_fit("corrected", cox(formula))
  add_periods("corrected", formula, 3)
  formula <- Surv(years, death) ~ hormones + age + size + grade + I(nodes > 3)
  add_fit("cut-off", cox(formula))
  add_each_alone("cut-off", formula, cox)
  add_fit("landmark", cox(Surv(years - 2, death) ~ I(recur == 1 & rtime <= 730) + hormones + age + size + grade, d[d$years > 2, ]))
  add_rates("rates", d$years, 0 * d$years, d$death, d$hormones, 3)
}

competing <- function() {
  d <<- d[complete.cases(d[c("hgb", "mspike")]), ]
  d$cause <<- factor(d$cause, c("censored", "malignancy", "death"))
  add_means(c("age", "hgb", "mspike"), "sex")
  at <- summary(survfit(Surv(years, cause) ~ sex, d), times = c(5, 10, 15))
  for (cause in 2:3) add(paste("incidence", rep(c("F", "M"), each = 3), levels(d$cause)[cause], at$time), at$pstate[, cause], at$std.err[, cause])
  is_event <- d$cause == "malignancy"
  add_rates("rates", d$years, 0 * d$years, is_event, d$sex, c(5, 10))
  by_age <- add_rates("rates by age", d$years, d$age, is_event, d$sex, 75)
  weights <- 1000 * c(91000, 9000) / 1e5 / by_age$pyears
  add(paste("rates by age", c("F", "M"), "standardised"), colSums(weights * by_age$event), sqrt(colSums(weights^2 * by_age$event)))
  formula <- Surv(years, cause == "malignancy") ~ sex + age + hgb + mspike
  add_fit("cause-specific", cox(formula))
  rows <- finegray(Surv(years, cause) ~ id + sex + age + hgb + mspike + site + strata(site), d, etype = "malignancy")
  rows$site <- d$site[match(rows$id, d$id)]
  fine_gray <- function(formula) cox(update(formula, Surv(fgstart, fgstop, fgstatus) ~ .), rows, weights = rows$fgwt, cluster = rows$id)
  add_fit("subdistribution", fine_gray(formula))
  add_each_alone("subdistribution", formula, fine_gray)

  d$high <<- factor(d$mspike > 1.5)
  formula <- years ~ high + sex + age + hgb
  models <- list(flexible(formula, is_event, "standardised"), flexible(formula, d$cause == "death", "standardised", TRUE))
  add(paste("standardised", 1:4), models[[1]]$slopes, models[[1]]$errors)
  add_standardised("standardised", models, function(level) transform(d, high = factor(level, levels(high))), levels(d$high), 10)
}

longitudinal <- function() {
  visits <- d[complete.cases(d[c("hepato", "stage")]), ]
  visits$drug <- factor(visits$drug, c("placebo", "penicillamine"))
  gee <- function(formula, family) {
    do.call(geepack::geeglm, list(formula, family, visits, id = visits$id, corstr = "exchangeable", control = geepack::geese.control(1e-10)))
  }
  for (name in c("bilirubin", "liver")) {
    fit <- if (name == "liver") gee(hepato ~ drug + years + age + log(bili), binomial) else gee(log(bili) ~ drug * years + age + sex, gaussian)
    add(paste(name, seq_along(coef(fit))[-1] - 1), coef(fit)[-1], sqrt(diag(vcov(fit)))[-1])
    add(paste(name, "correlation"), fit$geese$alpha, sqrt(fit$geese$valpha))
  }
  add_each_alone("liver", hepato ~ drug + years + age + log(bili), function(formula) gee(formula, binomial))
  d <<- visits[visits$day == 0, ]
  add_means(c("age", "bili"), "drug")
  fit <- MASS::polr(factor(pmax(stage, 2)) ~ drug + age + log(bili), d, Hess = TRUE, control = list(reltol = 1e-15))
  add(paste("stage", 1:3), coef(fit), sqrt(diag(vcov(fit)))[1:3])
}

invisible(get(arguments[2])())
cat(jsonlite::toJSON(found, digits = NA, na = "null"))
