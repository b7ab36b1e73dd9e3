# silofit's results in R. This file needs only R and the jsonlite package.
#
#   source("results/silofit.R")
#   fit <- read_silofit("results/adjusted")
#   summary(fit); confint(fit); predict(fit, new_rows, type = "response")
#
# lmtest::coeftest, emmeans and broom's tidy and glance work too, if they are installed. A call gives the answer of R's
# own fit to the pooled rows, or an error that says what is missing.
# run_silofit() runs a study through the command line. Nothing in a result is ever evaluated as R code.

local({
  `%||%` <- function(value, otherwise) if (is.null(value)) otherwise else value
  key <- function(name) tolower(trimws(gsub("\\s+", " ", name)))
  as_number <- function(cells) suppressWarnings(as.numeric(as.character(cells)))
  as_matrix <- function(rows) matrix(as.numeric(unlist(rows)), length(rows), byrow = TRUE)
  read_sheet <- function(path) utils::read.csv(path, check.names = FALSE, fileEncoding = "UTF-8-BOM")

  refuse <- function(...) stop(..., call. = FALSE)

  # A method must take `...`, which would swallow an argument that it does not know.
  refuse_others <- function(...) {
    if (!...length()) return(invisible())
    given <- as.list(substitute(list(...)))[-1]
    names <- names(given) %||% character(length(given))
    refuse("A silofit model does not take ", toString(ifelse(nzchar(names), names, as.character(given))), " here.")
  }

  # Cells ------------------------------------------------------------------------------------------------------------

  # The place of each cell among the levels. Letter case does not count unless two levels differ only in it.
  match_level <- function(cells, levels) {
    levels <- as.character(unlist(levels))
    text <- as.character(cells)
    found <- match(trimws(text), levels)
    found[is.na(found)] <- match(key(text), key(levels))[is.na(found)]
    values <- if (is.logical(cells)) as.numeric(cells) else as_number(cells)
    found[is.na(found)] <- match(values, as_number(levels), incomparables = NA)[is.na(found)]
    found
  }

  # The settings of one column among texts such as "ward=999" or "ward:ICU=intensive".
  settings_of <- function(texts, column, mark) {
    parts <- regmatches(unlist(texts), regexec(sprintf("^(`[^`]+`|[^%s]+)%s(.*)$", mark, mark), unlist(texts)))
    unlist(lapply(parts, function(each) if (key(gsub("`", "", each[2])) == key(column)) each[3]))
  }

  # A column as the sites read it: with its value labels, the job's missing codes and its recodings.
  cells_of <- function(model, data, column) {
    place <- match(key(column), key(names(data)))
    if (is.na(place)) refuse("newdata has no column '", column, "'.")
    cells <- data[[place]]
    if (inherits(cells, "POSIXt")) return(as.numeric(as.POSIXct(format(cells), tz = "UTC")) / 86400)
    if (identical(model$column_schema[[column]]$type, "date")) return(as.numeric(as.Date(cells)))
    if (is.factor(cells)) cells <- as.character(cells)
    cells[!is.na(match_level(cells, settings_of(model$job$na, column, "=")))] <- NA
    codes <- unlist(model$column_schema[[column]]$codes)
    if (length(codes) && model$column_schema[[column]]$type == "words") {
      cells <- ifelse(as_number(cells) %in% codes, names(codes)[match(as_number(cells), codes)], cells)
    }
    if (length(recodings <- settings_of(model$job$recode, column, ":"))) {
      old_and_new <- "^(.*?[^<>])=(.*)$"
      old <- match_level(cells, sub(old_and_new, "\\1", recodings, perl = TRUE))
      cells <- ifelse(is.na(old), cells, trimws(sub(old_and_new, "\\2", recodings, perl = TRUE))[old])
    }
    cells
  }

  # Expressions ------------------------------------------------------------------------------------------------------

  # A spline or a polynomial. Each piece is its origin, and then the coefficients of the powers, the highest first.
  piecewise <- function(x, unit, breaks, pieces) {
    pieces <- pieces[findInterval(x, breaks) + 1, , drop = FALSE]
    x <- (x - pieces[, 1]) / unit
    Reduce(function(total, column) total * x + pieces[, column], seq_len(ncol(pieces))[-1], 0)
  }

  date_part <- function(part) function(days) as.numeric(format(as.Date(floor(days), origin = "1970-01-01"), part))
  operations <- list(
    log = log, log2 = log2, log10 = log10, log1p = log1p, exp = exp, sqrt = sqrt, abs = abs, floor = floor,
    negative = `-`, as.numeric = identity, as.Date = floor, year = date_part("%Y"),
    month = date_part("%m"), `!` = `!`, `+` = `+`, `-` = `-`, `*` = `*`, `/` = `/`, `^` = `^`, pmin = pmin,
    pmax = pmax, `<` = `<`, `<=` = `<=`, `>` = `>`, `>=` = `>=`, `==` = `==`, `&` = `&`, `|` = `|`
  )

  value_of <- function(tree, model, data) {
    labels <- as.character(unlist(tree$labels))
    numbers <- as.numeric(unlist(tree$numbers))
    args <- lapply(tree$args, value_of, model, data)
    place_among <- function(labels) match_level(coded_labels(args[[1]], tree$args[[1]], model, labels), labels)
    switch(tree$op,
      column = cells_of(model, data, tree$text),
      number = , date = rep(numbers, nrow(data)),
      text = rep(tree$text, nrow(data)),
      `NA` = rep(NA, nrow(data)),
      is.na = is.na(args[[1]]),
      `%in%` = !is.na(place_among(labels)),
      is = , event = ifelse(is.na(args[[1]]), NA, !is.na(place_among(labels))),
      factor = if (length(labels)) labels[place_among(labels)] else args[[1]],
      relabel = labels[match_level(args[[1]], tree$args[[1]]$labels)],
      ifelse = ifelse(args[[1]] != 0, args[[2]], args[[3]]),
      cut = as.character(cut(
        args[[1]], numbers, labels, right = !startsWith(tree$text, "[)"), include.lowest = tree$text %in% c("[]", "[)]")
      )),
      {
        operation <- operations[[tree$op]] %||% refuse("This model needs a newer silofit.R.")
        args <- lapply(seq_along(args), function(each) numbers_of(args[[each]], tree$args[[each]], model))
        suppressWarnings(if (length(args) == 1) operation(args[[1]]) else Reduce(operation, args))
      }
    )
  }

  codes_of <- function(tree, model) if (tree$op == "column") unlist(model$column_schema[[tree$text]]$codes)

  # A labelled column answers to its codes as well as its labels, and a column of dates to dates.
  coded_labels <- function(cells, tree, model, wanted) {
    if (tree$op == "column" && identical(model$column_schema[[tree$text]]$type, "date")) {
      return(format(as.Date(cells, origin = "1970-01-01")))
    }
    codes <- codes_of(tree, model)
    if (!length(codes)) return(cells)
    ifelse(is.na(match_level(cells, wanted)) & cells %in% names(codes), codes[as.character(cells)], cells)
  }

  numbers_of <- function(cells, tree, model) {
    if (!is.character(cells)) return(as.numeric(cells))
    codes <- codes_of(tree, model) %||% c(`TRUE` = 1, `FALSE` = 0)
    values <- ifelse(cells %in% names(codes), codes[cells], as_number(cells))
    if (any(is.na(values) & !is.na(cells) & nzchar(cells))) {
      refuse("'", tree$text, "' must hold numbers.")
    }
    unname(values)
  }

  # Terms ------------------------------------------------------------------------------------------------------------

  # The factors whose product a term is: each a number, a level of a category, or a column of a curve.
  factors_of <- function(record) {
    built <- record$built %||% return(list(record))
    built$parts %||% list(built)
  }

  tree_of <- function(model, feature) model$derived[[feature]] %||% list(op = "column", text = feature)

  factor_values <- function(part, model, data) {
    tree <- tree_of(model, part$column)
    cells <- value_of(tree, model, data)
    if (!is.null(part$level)) {
      levels <- unlist(model$levels[[part$column]])
      places <- match_level(cells, levels)
      if (any(new <- is.na(places) & !is.na(cells) & nzchar(cells))) {
        refuse("'", part$column, "' has the new level ", cells[new][1], ".")
      }
      return(as.numeric(levels[places] == part$level))
    }
    x <- numbers_of(cells, tree, model)
    x[!is.finite(x)] <- NA
    if (is.null(part$pieces)) x else piecewise(x, part$unit, as.numeric(unlist(part$breaks)), as_matrix(part$pieces))
  }

  term_values <- function(record, model, data) {
    Reduce(`*`, lapply(factors_of(record), factor_values, model, data))
  }

  # A call is parsed only to be spelled as R would spell it.
  spelled <- function(text) tryCatch(deparse1(str2lang(text), backtick = TRUE), error = function(error) text)

  # The call that makes a factor of this column in the formula, if there is one. R names its levels by that call.
  factor_call <- function(part, column) {
    if (!is.call(part)) return(NULL)
    makers <- c("factor", "as.factor", "relevel")
    if (deparse1(part[[1]]) %in% makers && key(deparse1(part[[2]])) == key(column)) return(part)
    Find(Negate(is.null), lapply(as.list(part)[-1], factor_call, column))
  }

  name_in_r <- function(record, model) {
    names <- vapply(factors_of(record), function(part) {
      if (!is.null(part$label)) return(paste0(spelled(sub("[0-9]+$", "", part$label)), sub("^.*\\)", "", part$label)))
      is_derived <- !is.null(model$derived[[part$column]])
      call <- tryCatch(factor_call(str2lang(model$job$formula), part$column), error = function(error) NULL)
      name <- if (is_derived) spelled(part$column) else deparse1(call %||% as.name(part$column), backtick = TRUE)
      paste0(name, part$level)
    }, "")
    paste(names, collapse = ":")
  }

  has_baseline <- function(model) model$kind %in% c("cox", "fine-gray", "flexible", "ordinal")
  is_stratified <- function(model) model$kind %in% c("cox", "fine-gray")
  has_intercept <- function(model) !has_baseline(model) && !isTRUE(model$job$no_intercept)
  has_offset <- function(model) !is.null(model$derived[["(offset)"]])
  is_weighted <- function(model) !is.null(model$job$weights %||% model$job$propensity)
  is_linear <- function(model) model$job$family == "gaussian" && (model$link %||% "identity") == "identity"

  # Whether R's lm would give this fit.
  is_lm <- function(model) {
    is_linear(model) && model$job$loss == "mse" && !is.null(model$inference) &&
      is.null(model$random_effects %||% model$gee %||% model$imputation %||% model$privacy)
  }

  # The row of the design for which a baseline holds: the pooled means, at no site in particular.
  centre_of <- function(model) {
    c(numeric(length(model$site_intercepts)), vapply(model$terms, function(record) record$mean, 0))
  }

  # A column for each coefficient. A row without a site gets the sites' mean intercept.
  design_of <- function(object, data) {
    model <- object$model
    columns <- lapply(model$terms, function(record) {
      values <- term_values(record, model, data)
      if (identical(model$job$missing, "mean")) values[is.na(values)] <- record$mean
      for (empty in model$empty_cells) values[which(term_values(empty, model, data) != 0)] <- NA
      values
    })
    design <- matrix(as.numeric(unlist(columns)), nrow(data))
    sites <- names(model$site_intercepts)
    if (length(sites)) {
      rows <- vapply(model$sites[sites], function(site) site$rows, 0)
      shares <- matrix(if (has_baseline(model)) 0 else rows / sum(rows), nrow(data), length(sites), byrow = TRUE)
      if ("site" %in% key(names(data))) {
        places <- match_level(cells_of(model, data, "site"), sites)
        if (anyNA(places)) refuse("The model's sites are ", toString(sites), ".")
        shares <- diag(length(sites))[places, , drop = FALSE]
      }
      design <- cbind(shares, design)
    } else if (has_intercept(model)) {
      design <- cbind(1, design)
    }
    `dimnames<-`(design, list(rownames(data), names(object$coefficients)))
  }

  offset_of <- function(model, data) {
    tree <- model$derived[["(offset)"]] %||% return(0)
    numbers_of(value_of(tree, model, data), tree, model)
  }

  # Reading ----------------------------------------------------------------------------------------------------------

  # A wide model stores one triangle, as base64.
  symmetric <- function(stored, size) {
    if (!is.character(stored)) return(as_matrix(stored))
    lower <- matrix(0, size, size)
    lower[lower.tri(lower, diag = TRUE)] <- readBin(jsonlite::base64_dec(stored), "double", size^2, endian = "little")
    lower + t(lower) - diag(diag(lower))
  }

  # Satterthwaite's degrees of freedom for one combination of the coefficients of a linear mixed model.
  satterthwaite <- function(weights, covariance, changes) {
    variance <- function(matrix) drop(weights %*% matrix %*% weights)
    2 * variance(covariance)^2 / sum(vapply(changes, variance, 0)^2)
  }

  changes_of <- function(model, size) lapply(model$inference$freedom$changes, symmetric, size)

  # Of each coefficient's t test. They are infinite for a z test.
  degrees_of_freedom <- function(model, own_names, covariance) {
    inference <- model$inference
    if (length(model$imputation$df)) return(vapply(own_names, function(name) model$imputation$df[[name]] %||% Inf, 0))
    if (length(inference$freedom$most)) return(vapply(inference$freedom$most, `%||%`, 0, Inf))
    if (length(changes <- changes_of(model, length(own_names)))) {
      return(apply(diag(length(own_names)), 1, satterthwaite, replace(covariance, is.na(covariance), 0), changes))
    }
    if (!is.null(inference$clusters)) return(inference$clusters - 1)
    if (is.null(inference) || isTRUE(inference$normal)) Inf else model$df_resid
  }

  # As in polr, an ordinal model's thresholds follow its coefficients. The file's covariance has them first, and at the
  # terms' means.
  with_thresholds <- function(covariance, model) {
    count <- length(model$thresholds)
    size <- nrow(covariance)
    moved <- rbind(
      cbind(matrix(0, size, count), diag(size)), cbind(diag(count), outer(rep(1, count), centre_of(model)))
    )
    whole <- matrix(NA_real_, size + count, size + count)
    if (!is.null(stored <- model$inference$centred_covariance)) {
      whole <- moved %*% symmetric(stored, size + count) %*% t(moved)
    }
    whole[seq_len(size), seq_len(size)] <- covariance
    `dimnames<-`(whole, rep(list(c(rownames(covariance), names(model$thresholds))), 2))
  }

  read_model <- function(path) {
    model <- jsonlite::read_json(path)
    if (identical(model$kind, "multinomial")) {
      refuse("a multinomial model has no methods here. Read coefficients.csv and vcov.csv, which are beside it.")
    }
    sites <- names(model$site_intercepts)
    intercepts <- if (length(sites)) unlist(model$site_intercepts) else if (has_intercept(model)) model$intercept
    own_names <- c(if (length(sites)) sprintf("(intercept %s)", sites) else rep("(intercept)", length(intercepts)),
                   names(model$terms))
    names <- c(if (length(sites)) paste0("site", sites) else rep("(Intercept)", length(intercepts)),
               unname(vapply(model$terms, name_in_r, "", model)))
    estimates <- stats::setNames(c(intercepts, unlist(model$coefficients[names(model$terms)])), names)
    covariance <- matrix(NA_real_, length(names), length(names), dimnames = list(names, names))
    if (!is.null(model$covariance)) {
      covariance[] <- symmetric(model$covariance$matrix, length(names))
      unsure <- vapply(own_names, function(name) is.null(model$standard_errors[[name]]), TRUE)
      covariance[unsure, ] <- covariance[, unsure] <- NA
      estimates[unsure & estimates == 0] <- NA # it follows from the other terms
    }
    df <- degrees_of_freedom(model, own_names, covariance)
    if (model$kind == "ordinal") covariance <- with_thresholds(covariance, model)
    sheets <- file.path(dirname(path), paste0(c("effects", "subgroups", "periods", "univariable", "balance", "validation"), ".csv"))
    sheets <- sheets[file.exists(sheets)]
    tables <- stats::setNames(lapply(sheets, read_sheet), sub("\\.csv$", "", basename(sheets)))
    call <- call("silofit", formula = model$job$formula %||% model$target)
    parts <- list(coefficients = estimates, covariance = covariance, df = unname(df), model = model, call = call)
    parts$zeta <- unlist(model$thresholds)
    structure(c(parts, tables), class = "silofit")
  }

  read_silofit <- function(path) {
    if (!file.exists(path)) refuse("There is no ", path, ".")
    if (!dir.exists(path)) return(read_model(path))
    if (file.exists(model <- file.path(path, "model.json"))) return(read_model(model))
    for (sheet in file.path(path, c("description.csv", "curves.csv", "rates.csv", "validation.csv"))) {
      if (file.exists(sheet)) return(read_sheet(sheet))
    }
    if (!file.exists(study <- file.path(path, "study.json"))) refuse(path, " holds no finished result.")
    state <- jsonlite::read_json(study, simplifyVector = TRUE)
    names <- setdiff(state$begun, names(state$failures))
    results <- stats::setNames(lapply(file.path(path, names), read_silofit), names)
    results[names(state$failures)] <- list(NULL) # or `$` would take another analysis whose name starts alike
    results
  }

  # R puts its own folders first in LD_LIBRARY_PATH, where Python would find another Python's libraries. This returns
  # the setting without them, for system2.
  users_library_path <- function() {
    script <- file.path(paste0(R.home("etc"), Sys.getenv("R_ARCH")), "ldpaths")
    if (!file.exists(script)) return(character())
    added <- system(paste("unset LD_LIBRARY_PATH; .", shQuote(script), '; echo "$LD_LIBRARY_PATH"'), intern = TRUE)
    folders <- setdiff(strsplit(Sys.getenv("LD_LIBRARY_PATH"), ":")[[1]], unlist(strsplit(added, ":")))
    paste0("LD_LIBRARY_PATH=", shQuote(paste(folders, collapse = ":")))
  }

  # With `files`, each is a site on this machine. With an analyst's `kit`, the study goes to the consortium's server.
  run_silofit <- function(study, files = NULL, out, kit = NULL, options = character(), command = "silofit") {
    if (is.null(files) == is.null(kit)) refuse("Give either files or a kit.")
    arguments <- if (is.null(kit)) c("fit", path.expand(files), "--config") else c("submit", "--kit", path.expand(kit))
    arguments <- c(arguments, path.expand(study), "--out", path.expand(out), options)
    status <- system2(command, shQuote(arguments), env = users_library_path())
    if (status != 0) refuse("silofit ended with status ", status, ". Its message is above.")
    invisible(read_silofit(out))
  }

  # Figures of a fit -------------------------------------------------------------------------------------------------

  estimates_of <- function(object) c(object$coefficients, object$zeta)

  coefficient_table <- function(object, level = 0.95) {
    estimate <- estimates_of(object)
    df <- c(rep_len(object$df, length(object$coefficients)), rep(min(object$df), length(object$zeta)))
    error <- sqrt(diag(object$covariance))
    reach <- stats::qt((1 + level) / 2, df) * error
    data.frame(
      term = names(estimate), estimate, std.error = error, statistic = estimate / error,
      p.value = 2 * stats::pt(-abs(estimate / error), df), conf.low = estimate - reach,
      conf.high = estimate + reach, row.names = NULL
    )
  }

  check_errors <- function(model) {
    if (is.null(model$covariance)) refuse("This model has no standard errors: ", model$no_inference_reason, ".")
  }

  check_level <- function(level) {
    if (length(level) != 1 || !(level > 0 && level < 1)) refuse("The level is between 0 and 1, such as 0.95.")
  }

  # R profiles the likelihood of a glm, a polr or a mixed model, and that takes the rows.
  check_intervals <- function(model, level) {
    check_errors(model)
    check_level(level)
    if (!is.null(model$glm %||% model$thresholds %||% model$random_effects)) {
      message("These are Wald intervals, as in coefficients.csv. Profiling would need the rows.")
    }
  }

  covariance_of <- function(object, complete = TRUE, ...) {
    refuse_others(...)
    check_errors(object$model)
    kept <- complete | !is.na(estimates_of(object))
    object$covariance[kept, kept, drop = FALSE]
  }

  count_rows <- function(model) {
    model$privacy$rows %||% model$overlap %||% sum(vapply(model$sites, function(site) site$rows, 0))
  }

  # `use.fallback` has nothing to choose, since the count is never guessed.
  count_observations <- function(object, use.fallback = FALSE, ...) {
    refuse_others(...)
    model <- object$model
    if (model$kind == "ordinal" && is_weighted(model)) {
      refuse("polr counts the sum of the weights as its observations, and the result does not hold that sum.")
    }
    if (is_stratified(model)) model$events else count_rows(model)
  }

  # The coefficients and thresholds that were estimated, and a mixed model's variances and correlations.
  count_parameters <- function(model) {
    random <- model$random_effects
    count_rows(model) - model$df_resid + choose(length(random$sd) + 1, 2) + length(random$residual_sd)
  }

  residual_df <- function(object, ...) {
    refuse_others(...)
    if (is_stratified(object$model)) return(NULL) # as for coxph
    check_errors(object$model)
    count_observations(object) - count_parameters(object$model)
  }

  log_likelihood <- function(object, ...) {
    refuse_others(...)
    model <- object$model
    if (!is.null(model$imputation)) refuse("An imputed model pools several fits, so it has no one likelihood.")
    df <- count_parameters(model)
    if (!is.null(model$gee)) refuse("GEE maximises no likelihood.")
    if (has_baseline(model) && !is.null(model$inference)) {
      value <- model$log_likelihood
    } else if (!is.null(model$glm$aic)) {
      df <- df + (model$job$family %in% c("gaussian", "gamma", "negative-binomial")) # for the dispersion or theta
      value <- df - model$glm$aic / 2
    } else if (!is.null(model$random_effects)) {
      value <- -model$random_effects$criterion / 2
    } else if (is_lm(model)) {
      if (is_weighted(model)) refuse("A weighted linear model's likelihood needs the weights of the rows.")
      df <- df + 1
      value <- -count_rows(model) / 2 * (log(2 * pi * deviance_of(object) / count_rows(model)) + 1)
    } else {
      refuse("This model has no log-likelihood. That takes an exact maximum likelihood fit, with no penalty or noise.")
    }
    structure(value, df = df, nobs = if_known(count_observations, object), class = "logLik")
  }

  deviance_of <- function(object, ...) {
    refuse_others(...)
    model <- object$model
    if (!is.null(model$imputation)) refuse("An imputed model pools several fits, so it has no one deviance.")
    if (is_lm(model)) return(model$inference$sigma^2 * model$df_resid)
    if (model$kind == "ordinal") return(-2 * model$log_likelihood)
    if (is.null(model$glm) || !is.null(model$random_effects)) refuse("The result holds no deviance for this model.")
    model$glm$deviance
  }

  residual_sd <- function(object, ...) {
    refuse_others(...)
    if (is.null(random <- object$model$random_effects)) NextMethod() else random$residual_sd %||% 1
  }

  # The figure, or NULL if this model has none.
  if_known <- function(figure, object) tryCatch(as.numeric(figure(object)), error = function(error) NULL)

  figures_of <- function(object) {
    model <- object$model
    # lm's R squared is about 0 if there is no intercept, and counts an offset as explained. silofit's may do neither.
    differs <- has_offset(model) || isTRUE(model$job$no_intercept) && isTRUE(model$inference$about_mean)
    squares <- if (!differs) model$inference
    glm <- if (is.null(model$imputation)) model$glm
    figures <- list(
      r.squared = squares$r2, adj.r.squared = squares$adjusted_r2,
      sigma = if (is_linear(model)) if_known(stats::sigma, object), null.deviance = glm$null_deviance,
      deviance = if_known(deviance_of, object), logLik = if_known(log_likelihood, object),
      AIC = if_known(stats::AIC, object), BIC = if_known(stats::BIC, object), auc = if (!is_weighted(model)) glm$auc,
      concordance = if (!is_weighted(model) && is.null(model$imputation)) model$concordance,
      nevent = model$events %||% model$glm$events, df.residual = if_known(residual_df, object),
      nobs = if (is_stratified(model)) count_rows(model) else if_known(count_observations, object),
      sites = length(model$sites)
    )
    Filter(length, figures)
  }

  summarise <- function(object, ...) {
    refuse_others(...)
    test <- if (all(is.infinite(object$df))) "z" else "t"
    estimates <- estimates_of(object)
    table <- as.matrix(coefficient_table(object)[2:5])
    headings <- c("Estimate", "Std. Error", paste(test, "value"), sprintf("Pr(>|%s|)", test))
    dimnames(table) <- list(names(estimates), headings)
    if (is_stratified(object$model)) {
      table <- cbind(table[, 1], exp(table[, 1]), table[, -1, drop = FALSE])
      colnames(table) <- c("coef", "exp(coef)", "se(coef)", test, headings[4])
    } else {
      table <- table[!is.na(estimates), , drop = FALSE]
    }
    structure(c(list(coefficients = table, fit = object), figures_of(object)), class = "summary.silofit")
  }

  # lmtest takes z tests for every glm, and the residual degrees of freedom for polr.
  df_in_lmtest <- function(object) {
    model <- object$model
    if (!is.null(model$inference$clusters %||% model$gee %||% model$imputation %||% model$random_effects)) return(object$df)
    if (model$kind == "ordinal") residual_df(object) else if (is.null(model$glm)) object$df else Inf
  }

  # Predictions ------------------------------------------------------------------------------------------------------

  # What the sites' random effects add to each row. As in lme4, `re.form` is NULL for all of them, or NA or ~0 for none.
  random_part <- function(model, data, re.form) {
    random <- model$random_effects
    if (identical(re.form, NA) || identical(deparse1(re.form), "~0")) return(0)
    if (!is.null(re.form)) refuse("re.form is NULL for the random effects, or NA for none.")
    if (!is.null(random$group)) {
      refuse("The effects of each ", random$group, " stayed at the sites. Give re.form = NA for a typical one.")
    }
    places <- if ("site" %in% key(names(data))) match_level(cells_of(model, data, "site"), names(random$sites)) else NA
    if (anyNA(places)) {
      refuse("The result holds the random effects of these sites: ", toString(names(random$sites)),
             ". Name one in newdata's column site, or give re.form = NA for a typical site.")
    }
    Reduce(`+`, lapply(names(random$sd), function(name) {
      effects <- unname(vapply(random$sites, `[[`, 0, name))[places]
      if (name == "(intercept)") effects else effects * term_values(model$terms[[name]], model, data)
    }))
  }

  # The rows of a Cox model's design, less what they are compared with. coxph's own default is the means of each
  # stratum, which stayed at the sites.
  against_reference <- function(model, design, reference) {
    if (is.null(reference)) {
      message("Each row is compared with the pooled means, as by `silofit predict`. coxph would take its stratum's.")
      return(sweep(design, 2, centre_of(model)))
    }
    if (!identical(reference, "zero")) {
      refuse('That reference is a mean of the rows, which stayed at the sites. Give reference = "zero".')
    }
    if (has_offset(model)) {
      refuse("coxph centres an offset on its mean, which the result does not hold. Work from coef() instead.")
    }
    design
  }

  # The ends of an interval, as in predict.lm.
  with_interval <- function(object, fit, error, interval, level, weights) {
    model <- object$model
    check_level(level)
    if (!is_linear(model) || !is.null(model$random_effects %||% model$imputation)) {
      refuse("interval is for a linear model with no random effects or imputation. Give se.fit = TRUE instead.")
    }
    if (interval == "prediction") {
      if (!is_lm(model) || model$inference$kind != "classical") {
        refuse('A prediction interval needs least squares with classical errors. Give interval = "confidence" instead.')
      }
      if (is_weighted(model) && is.null(weights)) {
        warning("Assuming constant prediction variance even though model fit is weighted", call. = FALSE)
      }
      if (!is.null(weights) && !(is.numeric(weights) && length(weights) %in% c(1, length(fit)))) {
        refuse("weights is a number for each row of newdata.")
      }
      error <- sqrt(error^2 + model$inference$sigma^2 / (weights %||% 1))
    }
    reach <- stats::qt((1 + level) / 2, object$df) * error
    cbind(fit, lwr = fit - reach, upr = fit + reach)
  }

  predict_silofit <- function(object, newdata = NULL, type = NULL, se.fit = FALSE, times = NULL,
                              interval = c("none", "confidence", "prediction"), level = 0.95, weights = NULL,
                              reference = NULL, re.form = NULL, ...) {
    refuse_others(...)
    if (is.null(newdata)) refuse("The rows stayed at the sites, so predict needs newdata.")
    newdata <- as.data.frame(newdata)
    model <- object$model
    type <- match.arg(type, switch(model$kind,
      cox = , `fine-gray` = c("lp", "risk"), flexible = c("lp", "risk", "survival"), ordinal = c("class", "probs"),
      c("link", "response")
    ))
    interval <- match.arg(interval)
    is_mixed <- !is.null(model$random_effects)
    if (!is.null(times) && type != "survival") refuse('times is for type = "survival" of a flexible model.')
    if (!missing(level) && interval == "none") refuse("level is for an interval.")
    if (!is.null(weights) && interval != "prediction") refuse('weights is for interval = "prediction".')
    if (!is.null(reference) && !is_stratified(model)) refuse("reference is for a Cox model.")
    if (!is.null(re.form) && !is_mixed) refuse("re.form is for a model with random effects.")
    if (se.fit && type %in% c("survival", "probs", "class")) refuse('There is no se.fit for type = "', type, '".')
    if (se.fit && is_mixed && is.null(re.form)) refuse("se.fit is for the fixed effects alone. Give re.form = NA.")

    design <- design_of(object, newdata)
    if (is_stratified(model)) design <- against_reference(model, design, reference)
    if (length(model$baseline)) design <- sweep(design, 2, centre_of(model)) # the baseline is at the pooled means
    known <- which(!is.na(object$coefficients))
    design <- design[, known, drop = FALSE]
    eta <- drop(design %*% object$coefficients[known]) + offset_of(model, newdata)
    if (is_mixed) eta <- eta + random_part(model, newdata, re.form)
    link <- stats::make.link(switch(type, response = model$link %||% "identity", risk = "log", "identity"))
    fit <- switch(type,
      survival = survival_of(model, eta, times), class = , probs = levels_of(model, eta, type), link$linkinv(eta)
    )
    if (!se.fit && interval == "none") return(fit)

    error <- sqrt(rowSums((design %*% covariance_of(object)[known, known]) * design))
    if (interval != "none") fit <- with_interval(object, fit, error, interval, level, weights)
    if (!se.fit) return(fit)
    # For a risk, coxph multiplies the error by the square root of the risk.
    slope <- if (is_stratified(model) && type == "risk") sqrt(fit) else abs(link$mu.eta(eta))
    Filter(length, list(
      fit = fit, se.fit = error * slope, df = if (is_lm(model)) object$df,
      residual.scale = if (!is_mixed && (is_lm(model) || !is.null(model$glm))) model$inference$sigma
    ))
  }

  survival_of <- function(model, eta, times) {
    if (is.null(times)) refuse("Give the times for the survival.")
    if (!is.null(model$competing)) refuse("Other causes compete with this event. Get its risk from `silofit predict`.")
    baseline <- stats::splinefun(log(unlist(model$baseline_knots)), unlist(model$baseline), "natural")
    `colnames<-`(exp(-exp(outer(eta, baseline(log(times)), `+`))), times)
  }

  levels_of <- function(model, eta, type) {
    levels <- unlist(model$derived[[model$target]]$labels)
    up_to <- stats::plogis(outer(-eta, unlist(model$baseline), `+`))
    chances <- `colnames<-`(cbind(up_to, 1) - cbind(0, up_to), levels)
    if (type == "probs") drop(chances) else factor(levels[max.col(chances, "first")], levels)
  }

  # emmeans ----------------------------------------------------------------------------------------------------------

  # emmeans builds its grid from the rows. It gets stand-ins, which are right only about each column's levels or mean.
  # So a call that would ask more of them is refused.

  columns_in <- function(tree) if (tree$op == "column") tree$text else unlist(lapply(tree$args, columns_in))
  features_in <- function(record) vapply(factors_of(record), `[[`, "", "column")

  # The frame of the running call of emmeans' function of this name. emmeans does not pass its arguments to a model.
  frame_of <- function(name) {
    is_wanted <- function(depth) identical(sys.function(depth), getExportedValue("emmeans", name))
    depth <- Find(is_wanted, seq_len(sys.nframe()), right = TRUE)
    if (!is.null(depth)) sys.frame(depth)
  }

  # An argument of that call, or NULL if it was not given.
  asked <- function(argument, name = "ref_grid") {
    frame <- frame_of(name)
    if (is.null(frame)) return(NULL)
    if (!exists(argument, frame, inherits = FALSE)) return(eval(quote(list(...)), frame)[[argument]])
    if (!eval(call("missing", argument), frame)) frame[[argument]]
  }

  # The column's values at which an expression such as scale(x) or I(x / 10) has these, or NULL if it is not linear.
  unscaled <- function(tree, values) {
    if (tree$op == "column") return(values)
    args <- tree$args
    if (tree$op %in% c("+", "*") && args[[1]]$op == "number") args <- rev(args)
    inverse <- switch(tree$op, `+` = `-`, `-` = `+`, `*` = `/`, `/` = `*`)
    if (is.null(inverse) || length(args) != 2 || args[[2]]$op != "number") return(NULL)
    unscaled(args[[1]], inverse(values, args[[2]]$numbers[[1]]))
  }

  # Stand-ins for the column of a numeric feature: its two values if they are such as 0 and 1, or else three that have
  # its mean. They are NULL if the result does not say which.
  stand_in_numbers <- function(model, feature) {
    own <- model$terms[[feature]]
    record <- own %||% model$features[[feature]]
    if (is.null(own) && isTRUE(record$high - record$low == 1)) return(NULL)
    sd <- own$sd %||% ((record$high - record$low) / 4)
    values <- unscaled(tree_of(model, feature), record$mean + c(-1, 0, 1) * sd)
    if (!length(values)) return(NULL)
    share <- values[2] %% 1
    has_two <- share > 0 && isTRUE(all.equal((values[3] - values[2])^2, share * (1 - share), tolerance = 1e-9))
    if (has_two) floor(values[2]) + 0:1 else values[2] + 2.5 * (values - values[2])
  }

  # For each column of the grid: a factor of its levels, stand-ins for its numbers, or NULL if those are not known.
  stand_in_columns <- function(model) {
    as_factor <- function(levels) if (length(levels)) factor(unlist(levels), unlist(levels))
    columns <- if (length(model$site_intercepts)) list(site = as_factor(names(model$site_intercepts))) else list()
    cut_up <- character() # emmeans would average over every value of these
    for (feature in unique(unlist(lapply(model$terms, features_in)))) {
      tree <- tree_of(model, feature)
      levels <- model$levels[[feature]]
      if (tree$op == "relabel") levels <- (tree <- tree$args[[1]])$labels
      if (tree$op == "factor") tree <- tree$args[[1]]
      for (column in columns_in(tree)) {
        values <- as_factor(if (tree$op == "column") levels else model$column_schema[[column]]$levels)
        if (is.null(values) && is.null(levels)) values <- stand_in_numbers(model, feature)
        if (!is.factor(values) && tree_of(model, feature)$op %in% c("cut", "factor")) cut_up <- c(cut_up, column)
        columns[column] <- list(columns[[column]] %||% values)
      }
    }
    replace(columns, cut_up, list(NULL))
  }

  no_counts <- paste(
    "Those weights need the count of rows in each cell, which the result does not hold.",
    "Give the weights as numbers, one for each combination of levels that is averaged over."
  )

  stand_in_rows <- function(columns) {
    if (!is.null(asked("nesting"))) needs_rows()
    if (!is.null(asked("counterfactuals"))) {
      refuse("counterfactuals needs the rows, which stayed at the sites. Fit with --exposure, and read fit$effects.")
    }
    if (!is.na(pmatch(asked("wt.nuis") %||% "equal", c("proportional", "outer", "cells", "flat")))) refuse(no_counts)
    is_mean <- identical(asked("cov.reduce") %||% mean, mean) && identical(frame_of("ref_grid")$cov.keep, "2")
    at <- asked("at")
    unknown <- names(Filter(function(values) is.null(values) || !(is_mean || is.factor(values)), columns))
    if (length(wanted <- setdiff(unknown, names(at)))) {
      refuse("emmeans would take ", toString(wanted), " from the rows, which stayed at the sites. Give at = list(",
             toString(paste(wanted, "= ...")), ").")
    }
    for (name in names(Filter(is.null, columns))) { # emtrends takes its step from the range of these
      columns[[name]] <- mean(as.numeric(at[[name]])) + c(-0.1, 0, 0.1) * max(abs(as.numeric(at[[name]])), 1e-3)
    }
    # With weights of 0, emmeans does not take a combination that is absent here for a sign of nesting.
    rows <- lapply(columns, rep, length.out = 3 * max(lengths(columns)))
    structure(data.frame(rows, `(weights)` = 0, check.names = FALSE), stand_in = TRUE)
  }

  # The user's own rows, from emmeans(data = ).
  given_rows <- function(model, data, columns) {
    rows <- lapply(stats::setNames(nm = names(columns)), function(name) {
      cells <- data[[match(key(name), key(names(data)))]] %||% refuse("data has no column '", name, "'.")
      if (is.factor(columns[[name]])) as.factor(cells) else cells
    })
    stats::na.omit(data.frame(rows, check.names = FALSE))
  }

  # From the terms, emmeans learns which columns interact. From the call, it learns how the outcome was transformed.
  grid_rows <- function(object, data = NULL, ...) {
    model <- object$model
    columns <- stand_in_columns(model)
    if (!length(columns)) refuse("This model has no terms, so its mean is its intercept.")
    is_given <- !is.null(data) && is.null(attr(data, "stand_in")) # emtrends may hand the stand-ins back
    rows <- if (is_given) given_rows(model, data, columns) else stand_in_rows(columns)
    reads <- lapply(model$terms, function(record) {
      unlist(lapply(features_in(record), function(feature) columns_in(tree_of(model, feature))))
    })
    labels <- vapply(c(as.list(names(columns)), reads), function(names) {
      paste(sprintf("`%s`", gsub("([`\\\\])", "\\\\\\1", names)), collapse = ":")
    }, "")
    formula <- if (!has_baseline(model) && is.null(outcome_scale(model))) model$job$formula
    structure(
      rows, call = call("silofit", formula = formula), terms = stats::terms(stats::reformulate(labels)),
      predictors = names(columns), responses = character(), misc = list(has_counts = is_given)
    )
  }

  # The way back from an outcome such as scale(y). emmeans cannot read the centre and the scale from the formula.
  outcome_scale <- function(model) {
    if (!startsWith(model$target, "scale(") || is.null(tree <- model$derived[[model$target]])) return(NULL)
    ends <- unscaled(tree, 0:1) %||% refuse("emmeans cannot undo ", model$target, ".")
    emmeans::make.tran("scale", y = 0, center = ends[1], scale = diff(ends))
  }

  check_grid <- function(object) {
    model <- object$model
    if (anyNA(object$coefficients)) {
      refuse("Some terms follow from the others, and only the rows could say which means are estimable. Drop the ",
             "term, or merge the levels, of ", toString(names(which(is.na(object$coefficients)))), ".")
    }
    if (!is.null(asked("submodel") %||% asked("submodel", "emmeans"))) needs_rows()
    offset <- asked("offset") %||% if (is.null(asked("regrid"))) asked("offset", "emmeans")
    if (has_offset(model) && is.null(offset)) {
      refuse("emmeans would take the mean offset from the rows, which stayed at the sites. Give offset = 0 for a rate ",
             "in one unit, or such as offset = log(365). With regrid, give it to ref_grid.")
    }
    has_own_df <- !is.null(model$imputation) || length(unlist(model$inference$freedom$most))
    if (has_own_df && is.null(asked("df"))) {
      refuse("The result holds the degrees of freedom of each coefficient, but not those of a mean. Give the fewest, ",
             "df = ", signif(min(object$df), 4), ", or df = Inf for z tests.")
    }
  }

  # As emmeans gives them for the same model in R.
  scale_labels <- function(model) {
    if (has_baseline(model)) return(list(tran = "log", inv.lbl = "response"))
    if (!is.null(scale <- outcome_scale(model))) return(list(tran = scale, inv.lbl = "response"))
    if ((model$link %||% "identity") == "identity") return(list())
    list(tran = model$link, inv.lbl = switch(model$job$family, binomial = "prob", poisson = "rate", "response"))
  }

  # emmeans' own basis for polr, of a model whose one term is the whole design.
  ordinal_basis <- function(object, design, ...) {
    terms <- stats::terms(stats::reformulate("design", as.name(object$model$target)))
    parts <- list(coefficients = object$coefficients, zeta = object$zeta, method = "logistic", terms = terms)
    polr <- structure(parts, class = "polr")
    emmeans::emm_basis(polr, stats::delete.response(terms), list(), data.frame(design = I(design)), ...)
  }

  grid_basis <- function(object, trms, xlev, grid, misc, vcov. = stats::vcov, mode = NULL, lmer.df = mode, ...) {
    model <- object$model
    check_grid(object)
    design <- design_of(object, grid)
    covariance <- as.matrix(if (is.function(vcov.)) vcov.(object) else vcov.)
    basis <- if (model$kind == "ordinal") {
      ordinal_basis(object, design, vcov. = covariance, mode = mode, ...)
    } else {
      list(X = design, bhat = unname(object$coefficients), nbasis = matrix(NA), V = covariance,
           misc = scale_labels(model))
    }
    df_of <- function(weights) min(object$df)
    if (length(changes <- changes_of(model, ncol(design)))) {
      # emmeans' default is Kenward and Roger's method, and it too falls back on Satterthwaite's.
      method <- tolower(lmer.df %||% sub("^[kK].*", "satterthwaite", emmeans::get_emm_option("lmer.df")))
      method <- c("satterthwaite", "asymptotic")[pmatch(method, c("satterthwaite", "asymptotic"))]
      if (is.na(method)) refuse('Kenward and Roger\'s method needs the rows. Give lmer.df = "satterthwaite".')
      df_of <- function(weights) if (method == "asymptotic") Inf else satterthwaite(weights, object$covariance, changes)
      basis$misc$initMesg <- paste("Degrees-of-freedom method:", method)
    }
    basis$dffun <- function(k, dfargs) dfargs$of(k)
    basis$dfargs <- list(of = df_of)
    if (!misc$has_counts) basis$misc <- without_counts(basis$misc)
    basis
  }

  # The stand-ins' counts mean nothing, yet a later emmeans(grid, weights = ) would use them without asking the model.
  # These hooks make them -Inf. A mean that is weighted by them is then NaN, and is refused when it is estimated.
  without_counts <- function(misc) {
    own_hook <- misc$postGridHook
    misc$postGridHook <- function(grid, ...) {
      grid@grid$.wgt. <- -Inf
      if (is.null(own_hook)) grid else get(own_hook, asNamespace("emmeans"))(grid, ...)
    }
    misc$estHook <- function(grid, ...) {
      rows <- grid@linfct
      if (any(is.nan(rows))) refuse(no_counts)
      estimates <- drop(rows %*% grid@bhat) + (grid@grid$.offset. %||% 0)
      df <- ifelse(is.na(estimates), NA, apply(rows, 1, grid@dffun, grid@dfargs))
      cbind(estimates, sqrt(rowSums(rows %*% grid@V * rows)), df)[grid@misc$display %||% TRUE, , drop = FALSE]
    }
    misc
  }

  # Methods ----------------------------------------------------------------------------------------------------------

  needs_rows <- function(...) refuse("That needs the rows, which stayed at the sites.")

  methods <- list(
    vcov = covariance_of,
    nobs = count_observations,
    df.residual = residual_df,
    logLik = log_likelihood,
    deviance = deviance_of,
    sigma = residual_sd,
    predict = predict_silofit,
    summary = summarise,
    residuals = needs_rows,
    fitted = needs_rows,
    weights = needs_rows,
    model.frame = needs_rows,
    anova = function(object, ...) {
      refuse("anova needs the rows, which stayed at the sites. Compare two fits with lmtest::lrtest(small, large).")
    },
    BIC = function(object, ...) {
      lapply(list(object, ...), stats::nobs) # or R would give NA for a model that has no count
      NextMethod()
    },
    confint = function(object, parm = names(object$coefficients), level = 0.95, ...) {
      refuse_others(...)
      check_intervals(object$model, level)
      ends <- as.matrix(coefficient_table(object, level)[c("conf.low", "conf.high")])
      percents <- format(50 * (1 + c(-1, 1) * level), trim = TRUE, scientific = FALSE, digits = 3)
      dimnames(ends) <- list(names(estimates_of(object)), paste(percents, "%"))
      ends[parm, , drop = FALSE]
    },
    coeftest = function(x, vcov. = NULL, df = NULL, ...) {
      lmtest::coeftest.default(x, vcov., df %||% df_in_lmtest(x), ...)
    },
    coefci = function(x, parm = NULL, level = 0.95, vcov. = NULL, df = NULL, ...) {
      df <- df %||% df_in_lmtest(x)
      if (length(df) > 1) refuse("Each coefficient has its own degrees of freedom. Use confint, or give df.")
      lmtest::coefci.default(x, parm, level, vcov., df, ...)
    },
    print = function(x, digits = NULL, ...) {
      refuse_others(...)
      cat("A silofit model of", x$call$formula, "\n\n")
      print(estimates_of(x), digits = digits)
      invisible(x)
    },
    print.summary = function(x, ...) {
      model <- x$fit$model
      cat("A silofit model of", x$fit$call$formula, "\n\n")
      stats::printCoefmat(x$coefficients, ...)
      cat("\n", count_rows(model), " rows at ", toString(names(model$sites)), ".\n", sep = "")
      writeLines(strwrap(unlist(model$notes)))
      invisible(x)
    },
    tidy = function(x, conf.int = FALSE, conf.level = 0.95, exponentiate = FALSE, ...) {
      refuse_others(...)
      if (conf.int) check_intervals(x$model, conf.level)
      if (!conf.int && !missing(conf.level)) refuse("conf.level is for conf.int = TRUE.")
      table <- coefficient_table(x, conf.level)
      scaled <- c("estimate", "conf.low", "conf.high")
      if (exponentiate) table[scaled] <- exp(table[scaled])
      if (!conf.int) table <- table[1:5]
      if (length(x$zeta)) table$coef.type <- rep(c("coefficient", "scale"), c(length(x$coefficients), length(x$zeta)))
      table
    },
    glance = function(x, ...) {
      refuse_others(...)
      as.data.frame(figures_of(x))
    },
    # emmeans raises a message that is returned, and hides one that is raised.
    recover_data = function(object, ...) tryCatch(grid_rows(object, ...), error = conditionMessage),
    emm_basis = grid_basis
  )

  shown <- c(stats::setNames(methods, paste0(names(methods), ".silofit")), read_silofit = read_silofit,
             run_silofit = run_silofit)
  for (generic in c("tidy", "glance")) {
    if (exists(generic, globalenv(), mode = "function")) next
    shown[[generic]] <- if (requireNamespace("generics", quietly = TRUE)) {
      getExportedValue("generics", generic)
    } else {
      switch(generic, tidy = function(x, ...) UseMethod("tidy"), glance = function(x, ...) UseMethod("glance"))
    }
  }
  list2env(shown, globalenv())
  invisible()
})
