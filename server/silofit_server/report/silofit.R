# silofit's results in R. This file needs only R and the jsonlite package.
#
#   source("results/silofit.R")
#   fit <- read_silofit("results/adjusted")
#   summary(fit); confint(fit); predict(fit, new_rows, type = "response")
#
# lmtest::coeftest, emmeans and broom's tidy and glance work too, if they are installed.
# run_silofit() runs a study through the command line. Nothing in a result is ever evaluated as R code.

local({
  `%||%` <- function(value, otherwise) if (is.null(value)) otherwise else value
  key <- function(name) tolower(trimws(gsub("\\s+", " ", name)))
  as_number <- function(cells) suppressWarnings(as.numeric(as.character(cells)))
  as_matrix <- function(rows) matrix(as.numeric(unlist(rows)), length(rows), byrow = TRUE)
  read_sheet <- function(path) utils::read.csv(path, check.names = FALSE, fileEncoding = "UTF-8-BOM")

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
    if (is.na(place)) stop("newdata has no column '", column, "'.", call. = FALSE)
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
    negative = `-`, pnorm = stats::pnorm, as.numeric = identity, as.Date = floor, year = date_part("%Y"),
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
        operation <- operations[[tree$op]] %||% stop("This model needs a newer silofit.R.", call. = FALSE)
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
      stop("'", tree$text, "' must hold numbers.", call. = FALSE)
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

  # With `usual`, a feature that is missing stands at its pooled mean.
  factor_values <- function(part, model, data, usual) {
    tree <- tree_of(model, part$column)
    cells <- value_of(tree, model, data)
    if (!is.null(part$level)) {
      levels <- unlist(model$levels[[part$column]])
      places <- match_level(cells, levels)
      if (any(new <- is.na(places) & !is.na(cells) & nzchar(cells))) {
        stop("'", part$column, "' has the new level ", cells[new][1], ".", call. = FALSE)
      }
      values <- as.numeric(levels[places] == part$level)
      if (usual) values[is.na(values)] <- model$terms[[paste0(part$column, "=", part$level)]]$mean %||% 0
      return(values)
    }
    x <- numbers_of(cells, tree, model)
    if (usual) x[is.na(x)] <- (model$features[[part$column]] %||% model$terms[[part$column]])$mean
    x[!is.finite(x)] <- NA
    if (is.null(part$pieces)) x else piecewise(x, part$unit, as.numeric(unlist(part$breaks)), as_matrix(part$pieces))
  }

  term_values <- function(record, model, data, usual = FALSE) {
    Reduce(`*`, lapply(factors_of(record), factor_values, model, data, usual))
  }

  # A call is parsed only to be spelled as R would spell it.
  spelled <- function(text) tryCatch(deparse1(str2lang(text), backtick = TRUE), error = function(error) text)

  # The call that makes a factor of this column in the formula, if there is one. R names its levels by that call.
  factor_call <- function(part, column) {
    if (!is.call(part)) return(NULL)
    if (deparse1(part[[1]]) %in% c("factor", "as.factor") && key(deparse1(part[[2]])) == key(column)) return(part)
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

  has_baseline <- function(model) model$kind %in% c("cox", "flexible", "ordinal")
  has_intercept <- function(model) !has_baseline(model) && !isTRUE(model$job$no_intercept)
  term_means <- function(model) vapply(model$terms, function(record) record$mean, 0)

  # A column for each coefficient. A row without a site gets the sites' mean intercept.
  design_of <- function(object, data, usual = FALSE) {
    model <- object$model
    columns <- lapply(model$terms, function(record) {
      values <- term_values(record, model, data, usual)
      if (identical(model$job$missing, "mean")) values[is.na(values)] <- record$mean
      for (empty in model$empty_cells) values[which(term_values(empty, model, data, usual) != 0)] <- NA
      values
    })
    design <- matrix(as.numeric(unlist(columns)), nrow(data))
    sites <- names(model$site_intercepts)
    if (length(sites)) {
      rows <- vapply(model$sites[sites], function(site) site$rows, 0)
      shares <- matrix(rows / sum(rows), nrow(data), length(sites), byrow = TRUE)
      if ("site" %in% key(names(data))) {
        places <- match_level(cells_of(model, data, "site"), sites)
        if (anyNA(places)) stop("The model's sites are ", toString(sites), ".", call. = FALSE)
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

  # Of each coefficient's t test. They are infinite for a z test.
  degrees_of_freedom <- function(model, own_names, folder) {
    inference <- model$inference
    if (length(model$imputation$df)) return(vapply(own_names, function(name) model$imputation$df[[name]] %||% Inf, 0))
    if (!is.null(inference$freedom) && file.exists(path <- file.path(folder, "coefficients.csv"))) {
      return(utils::tail(read_sheet(path)$df, length(own_names)))
    }
    if (!is.null(inference$clusters)) return(inference$clusters - 1)
    if (is.null(inference) || isTRUE(inference$normal)) Inf else model$df_resid
  }

  read_model <- function(path) {
    model <- jsonlite::read_json(path)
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
    df <- degrees_of_freedom(model, own_names, dirname(path))
    sheets <- file.path(dirname(path), paste0(c("effects", "subgroups", "balance", "validation"), ".csv"))
    sheets <- sheets[file.exists(sheets)]
    tables <- stats::setNames(lapply(sheets, read_sheet), sub("\\.csv$", "", basename(sheets)))
    call <- call("silofit", formula = model$job$formula %||% model$target)
    parts <- list(coefficients = estimates, covariance = covariance, df = unname(df), model = model, call = call)
    structure(c(parts, tables), class = "silofit")
  }

  read_silofit <- function(path) {
    if (!file.exists(path)) stop("There is no ", path, ".", call. = FALSE)
    if (!dir.exists(path)) return(read_model(path))
    if (file.exists(model <- file.path(path, "model.json"))) return(read_model(model))
    for (sheet in file.path(path, c("description.csv", "curves.csv", "validation.csv"))) {
      if (file.exists(sheet)) return(read_sheet(sheet))
    }
    if (!file.exists(study <- file.path(path, "study.json"))) stop(path, " holds no finished result.", call. = FALSE)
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
    if (is.null(files) == is.null(kit)) stop("Give either files or a kit.", call. = FALSE)
    arguments <- if (is.null(kit)) c("fit", path.expand(files), "--config") else c("submit", "--kit", path.expand(kit))
    arguments <- c(arguments, path.expand(study), "--out", path.expand(out), options)
    status <- system2(command, shQuote(arguments), env = users_library_path())
    if (status != 0) stop("silofit ended with status ", status, ". Its message is above.", call. = FALSE)
    invisible(read_silofit(out))
  }

  # Methods ----------------------------------------------------------------------------------------------------------

  coefficient_table <- function(object, level = 0.95) {
    estimate <- object$coefficients
    error <- sqrt(diag(object$covariance))
    reach <- stats::qt((1 + level) / 2, object$df) * error
    data.frame(
      term = names(estimate), estimate, std.error = error, statistic = estimate / error,
      p.value = 2 * stats::pt(-abs(estimate / error), object$df), conf.low = estimate - reach,
      conf.high = estimate + reach, row.names = NULL
    )
  }

  count_rows <- function(object, ...) {
    object$model$privacy$rows %||% object$model$overlap %||% sum(vapply(object$model$sites, function(site) site$rows, 0))
  }

  predict_silofit <- function(object, newdata, type = "link", se.fit = FALSE, times = NULL, ...) {
    if (missing(newdata)) stop("The rows stayed at the sites, so predict needs newdata.", call. = FALSE)
    model <- object$model
    types <- switch(model$kind,
      cox = c("lp", "risk"), flexible = c("lp", "risk", "survival"), ordinal = c("probs", "class"), "response"
    )
    type <- match.arg(type, c("link", types))
    design <- design_of(object, as.data.frame(newdata))
    if (has_baseline(model)) design <- sweep(design, 2, term_means(model)) # against a person with the pooled means
    known <- !is.na(object$coefficients)
    design <- design[, known, drop = FALSE]
    eta <- drop(design %*% object$coefficients[known]) + offset_of(model, as.data.frame(newdata))
    if (type %in% c("survival", "probs", "class")) {
      if (se.fit) stop("se.fit is for the types link, response, lp and risk.", call. = FALSE)
      return(if (type == "survival") survival_of(model, eta, times) else levels_of(model, eta, type))
    }
    link <- stats::make.link(switch(type, response = model$link %||% "identity", risk = "log", "identity"))
    if (!se.fit) return(link$linkinv(eta))
    error <- sqrt(rowSums((design %*% object$covariance[known, known]) * design))
    list(fit = link$linkinv(eta), se.fit = error * abs(link$mu.eta(eta)))
  }

  survival_of <- function(model, eta, times) {
    if (is.null(times)) stop("Give the times for the survival.", call. = FALSE)
    baseline <- stats::splinefun(log(unlist(model$baseline_knots)), unlist(model$baseline), "natural")
    `colnames<-`(exp(-exp(outer(eta, baseline(log(times)), `+`))), times)
  }

  levels_of <- function(model, eta, type) {
    levels <- unlist(model$derived[[model$target]]$labels)
    up_to <- stats::plogis(outer(-eta, unlist(model$baseline), `+`))
    chances <- `colnames<-`(cbind(up_to, 1) - cbind(0, up_to), levels)
    if (type == "probs") chances else factor(levels[max.col(chances, "first")], levels)
  }

  columns_in <- function(tree) if (tree$op == "column") tree$text else unlist(lapply(tree$args, columns_in))

  # emmeans builds its grid from rows. These stand in for them: every level, and each number at its pooled mean.
  stand_in_rows <- function(object, data = NULL, ...) {
    model <- object$model
    features <- unique(unlist(lapply(model$terms, function(record) lapply(factors_of(record), `[[`, "column"))))
    columns <- list()
    for (feature in features) {
      tree <- tree_of(model, feature)
      if (tree$op == "factor") tree <- tree$args[[1]]
      if (tree$op == "column") {
        levels <- unlist(model$levels[[feature]])
        record <- model$features[[feature]] %||% model$terms[[feature]]
        is_zero_or_one <- !is.null(own <- model$terms[[feature]]) && abs(own$sd^2 - own$mean * (1 - own$mean)) < 1e-9
        columns[[tree$text]] <- if (length(levels)) factor(levels, levels) else if (is_zero_or_one) 0:1 else record$mean
      } else {
        for (column in setdiff(columns_in(tree), names(columns))) {
          levels <- unlist(model$column_schema[[column]]$levels)
          columns[[column]] <- if (length(levels)) factor(levels, levels) else Inf # emmeans would drop NA
        }
      }
    }
    # Each level stands beside the first and the last of every other factor, so that none seems nested in another.
    varied <- lapply(names(columns), function(name) lapply(list(utils::head, utils::tail), function(end) {
      data.frame(replace(lapply(columns, end, 1), name, columns[name]), check.names = FALSE)
    }))
    rows <- data %||% do.call(rbind, unlist(varied, recursive = FALSE))
    terms <- stats::terms(stats::reformulate(sprintf("`%s`", gsub("([`\\\\])", "\\\\\\1", names(columns)))))
    structure(rows[names(columns)], call = object$call, terms = terms, predictors = names(columns), responses = character())
  }

  grid_basis <- function(object, trms, xlev, grid, ...) {
    model <- object$model
    known <- !is.na(object$coefficients)
    link <- if (model$kind == "ordinal") "logit" else if (has_baseline(model)) "log" else model$link %||% "identity"
    # A number that is only inside a function has no known mean, so its term is held at the term's own mean.
    grid[] <- lapply(grid, function(values) replace(values, values %in% Inf, NA))
    inverse <- if (has_baseline(model)) "ratio" else if (link %in% c("logit", "probit")) "prob" else "response"
    list(
      X = design_of(object, grid, usual = TRUE)[, known, drop = FALSE], bhat = unname(object$coefficients[known]),
      nbasis = matrix(NA), V = object$covariance[known, known, drop = FALSE], dffun = function(k, dfargs) dfargs$df,
      dfargs = list(df = min(object$df)), misc = if (link == "identity") list() else list(tran = link, inv.lbl = inverse)
    )
  }

  methods <- list(
    vcov = function(object, ...) object$covariance,
    nobs = count_rows,
    AIC = function(object, ...) object$model$glm$aic %||% stop("This model has no AIC.", call. = FALSE),
    df.residual = function(object, ...) object$df,
    predict = predict_silofit,
    confint = function(object, parm = names(object$coefficients), level = 0.95, ...) {
      ends <- as.matrix(coefficient_table(object, level)[c("conf.low", "conf.high")])
      dimnames(ends) <- list(names(object$coefficients), paste(format(50 * (1 + c(-1, 1) * level), trim = TRUE), "%"))
      ends[parm, , drop = FALSE]
    },
    print = function(x, ...) {
      cat("A silofit model of", x$call$formula, "\n\n")
      print(x$coefficients, ...)
      invisible(x)
    },
    summary = function(object, ...) {
      test <- if (all(is.infinite(object$df))) "z" else "t"
      table <- as.matrix(coefficient_table(object)[2:5])
      headings <- c("Estimate", "Std. Error", paste(test, "value"), sprintf("Pr(>|%s|)", test))
      dimnames(table) <- list(names(object$coefficients), headings)
      structure(list(coefficients = table, fit = object), class = "summary.silofit")
    },
    tidy = function(x, conf.int = FALSE, conf.level = 0.95, exponentiate = FALSE, ...) {
      table <- coefficient_table(x, conf.level)
      scaled <- c("estimate", "conf.low", "conf.high")
      if (exponentiate) table[scaled] <- exp(table[scaled])
      if (conf.int) table else table[1:5]
    },
    glance = function(x, ...) {
      model <- x$model
      figures <- list(
        r.squared = model$inference$r2, adj.r.squared = model$inference$adjusted_r2,
        sigma = if (!is.null(model$inference$r2)) model$inference$sigma, null.deviance = model$glm$null_deviance,
        deviance = model$glm$deviance, AIC = model$glm$aic, auc = model$glm$auc, logLik = model$log_likelihood,
        concordance = model$concordance, nevent = model$events %||% model$glm$events, df.residual = model$df_resid,
        nobs = count_rows(x), sites = length(model$sites)
      )
      as.data.frame(Filter(Negate(is.null), figures))
    },
    recover_data = stand_in_rows,
    emm_basis = grid_basis
  )
  methods$print.summary <- function(x, ...) {
    cat("A silofit model of", x$fit$call$formula, "\n\n")
    stats::printCoefmat(x$coefficients, ...)
    cat("\n", count_rows(x$fit), " rows at ", toString(names(x$fit$model$sites)), ".\n", sep = "")
    writeLines(strwrap(unlist(x$fit$model$notes)))
    invisible(x)
  }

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
