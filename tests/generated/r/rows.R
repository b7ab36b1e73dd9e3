# Turns a drawn table into the rows and the design matrix of a model.

EVENT_WORDS <- c("yes", "dead", "discharged")

read_table <- function(study) {
  table <- as.data.frame(study$table, stringsAsFactors = TRUE)
  if (is.factor(table$status)) table$status <- table$status %in% EVENT_WORDS
  if (!is.null(table$cause)) table$cause <- relevel(table$cause, "censored")
  if (!is.null(study$options$reference)) table$ward <- relevel(table$ward, "surgical")
  table$weight <- if (is.null(study$options$weights)) 1 else as.numeric(table[[study$options$weights]])
  table <- table[table$weight > 0, ]
  table$person <- if (study$repeated) paste(table$site, table$patient) else seq_len(nrow(table))
  if (is.null(study$options$where)) return(table)
  table[which(eval(str2lang(study$options$where), table)), ]
}

# Return the rows in which the formula is known and defined. Knots, scales and polynomials come from these alone.
usable_rows <- function(formula, table, others = NULL) {
  table <- table[complete.cases(table[c(all.vars(formula), others)]), ]
  is_defined <- function(column) if (is.numeric(column)) is.finite(rowSums(cbind(unclass(column)))) else !is.na(column)
  frame <- model.frame(formula, table, na.action = na.pass)
  droplevels(table[Reduce(`&`, lapply(frame, is_defined)), ])
}

# Return the rows that the propensity model used, with their weights.
with_propensity_weights <- function(study, table) {
  if (is.null(study$propensity)) return(table)
  formula <- as.formula(study$propensity)
  table <- usable_rows(formula, table)
  e <- fitted(glm(formula, binomial, table, control = TIGHT))
  table$weight <- switch(study$options$estimand,
    ate = ifelse(table$treated, 1 / e, 1 / (1 - e)),
    att = ifelse(table$treated, 1, e / (1 - e)),
    overlap = ifelse(table$treated, 1 - e, e),
    matching = pmin(e, 1 - e) / ifelse(table$treated, e, 1 - e)
  )
  table
}

# Return the rows, the outcome, and the columns that do not follow from earlier ones.
design_of <- function(study, table) {
  formula <- reformulate(study$terms, str2lang(study$outcome))
  rows <- usable_rows(formula, table, c(study$strata, study$options$cluster))
  frame <- model.frame(formula, rows, drop.unused.levels = TRUE)
  note_small_groups(study, rows, frame)
  if (any(vapply(frame[-1], nlevels, 0) == 1)) no_fit("a category has one level")
  design <- list(rows = rows, frame = frame, y = model.response(frame), w = rows$weight)
  design$offset <- model.offset(frame) %||% numeric(nrow(rows))
  design$stratum <- interaction(rows[c("site", study$strata)], drop = TRUE)
  if (!is.null(study$options$cluster)) design$cluster <- droplevels(interaction(rows[c("site", study$options$cluster)]))
  design$all_columns <- columns_of(study, design, frame)
  design$x <- design$all_columns[, independent_columns(study, design), drop = FALSE]
  design
}

# Note the groups that the guards would find too small. A site's people can be hidden by those of other sites, but only
# if they stay hidden when any one of those takes its own rows out.
note_small_groups <- function(study, rows, frame) {
  fact("one site", nlevels(rows$site) == 1)
  people_by <- function(...) tapply(rows$person, list(...), function(each) length(unique(each)), default = 0)
  width <- tryCatch(ncol(model.matrix(terms(frame), frame)), error = function(one_level) 0)
  fact("a small site", min(people_by(rows$site)) < max(10, 3 * width))
  columns <- c(frame[-1], rows[c(study$strata, intersect(study$options$subgroups, names(rows)))])
  categories <- Filter(function(each) !is.matrix(each) && length(unique(each)) <= 5, columns)
  pairs <- if (length(categories) > 1) combn(categories, 2, interaction, simplify = FALSE)
  holds_of_any <- function(groupings, test) any(vapply(groupings, function(each) test(people_by(each, rows$site)), NA))
  is_small <- if (identical(study$random[2], "site")) function(counts) any(counts %in% 1:2) else is_too_few
  fact("a rare level", holds_of_any(categories, is_small))
  fact("a rare cell", holds_of_any(pairs, is_small))
  events <- events_of(study, model.response(frame))
  fact("few events", !is.null(events) && is_small(people_by(events, rows$site)))
  fact("a level is scarce everywhere", holds_of_any(categories, function(counts) any(apply(counts, 1, max) %in% 1:9)))
  fact("sites have different levels", holds_of_any(Filter(is.factor, categories), has_levels_of_their_own))
}

# Whether two levels are each scarce at a site that has the other, as when two sites spell one level in two ways.
has_levels_of_their_own <- function(counts) {
  has_only <- (counts >= 3) %*% t(counts < 10) > 0
  any(has_only & t(has_only) & !diag(nrow(counts)))
}

# Whether a group, which is a row of counts by site, has 1 or 2 people at a site that the other sites cannot hide.
is_too_few <- function(counts) {
  any(apply(counts, 1, function(each) any(each %in% 1:2) && (length(each) < 3 || sum(each) - max(each) < 3)))
}

# Return the design matrix of a model frame. Its attribute "term" gives each column's term.
columns_of <- function(study, design, frame) {
  x <- model.matrix(terms(design$frame), frame)
  term <- c("", labels(terms(design$frame)))[attr(x, "assign") + 1]
  slopes <- x[, term != "", drop = FALSE]
  sites <- if (isTRUE(study$options$site_effects)) indicators(design$rows$site, "(Intercept %s)")
  if (study$family %in% c("cox", "fine-gray", "flexible", "ordinal")) {
    x <- cbind(if (!is.null(sites)) sites[, -1, drop = FALSE] - sites[, 1], slopes) # against the sites' mean
  } else if (!is.null(sites)) {
    x <- cbind(sites, slopes)
  }
  structure(x, term = setNames(term[term != ""], colnames(slopes)))
}

indicators <- function(groups, pattern = "%s") {
  structure(outer(groups, levels(groups), "==") + 0, dimnames = list(NULL, sprintf(pattern, levels(groups))))
}

independent_columns <- function(study, design) {
  baseline <- switch(study$family, cox = , "fine-gray" = indicators(design$stratum), flexible = , ordinal = cbind(design$w^0))
  before <- if (is.null(baseline)) 0 else ncol(baseline)
  found <- qr(cbind(baseline, design$all_columns), tol = 1e-9)
  kept <- found$pivot[seq_len(found$rank)] - before
  rank_without_strata <- qr(cbind(1, design$all_columns), tol = 1e-9)$rank - 1
  fact("a term is constant within strata", study$family %in% c("cox", "fine-gray") && sum(kept > 0) < rank_without_strata)
  if (is.null(study$options$l2)) return(kept[kept > 0])
  which(apply(design$all_columns, 2, sd) > 0) # a penalty tells the others apart
}
