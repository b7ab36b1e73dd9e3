# Answers each line of JSON on standard input, which is a drawn table and study, with a line of the right figures.

suppressMessages({
  library(splines)
  library(survival)
})
options(warn = -1)
scripts <- c("reply", "rows", "fits", "mixed", "likelihoods", "errors", "summaries", "models", "effects", "curves", "further")
for (script in scripts) source(paste0(script, ".R"))

send <- function(value) {
  cat(jsonlite::toJSON(value, auto_unbox = TRUE, digits = I(17), na = "null", null = "null"), "\n", sep = "")
  flush(stdout())
}

answer <- function(study) {
  start_reply()
  study$terms <- unlist(study$terms)
  study$strata <- unlist(study$strata)
  failure <- tryCatch(
    {
      table <- with_propensity_weights(study, read_table(study))
      switch(study$model, curves = report_curves, rates = report_rates, report_model)(study, table)
      NULL
    },
    no_fit = function(stopped) list(no_fit = conditionMessage(stopped)),
    error = function(error) list(error = conditionMessage(error))
  )
  c(list(figures = as.list(reply$figures), ranges = as.list(reply$ranges), facts = I(reply$facts)), failure)
}

send(names(FITS))
input <- file("stdin", "r")
while (length(line <- readLines(input, 1))) send(suppressMessages(answer(jsonlite::fromJSON(line))))
