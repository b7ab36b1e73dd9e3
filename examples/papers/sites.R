# Deals three data sets of R's survival package to four sites, of which one is small. Run: Rscript sites.R FOLDER
#
#   rotterdam  breast cancer (Royston and Altman 2013)
#   mgus2      monoclonal gammopathy (Kyle et al. 2002)
#   pbcseq     primary biliary cirrhosis, with a row for each visit (Murtaugh et al. 1994)

library(survival)
folder <- commandArgs(trailingOnly = TRUE)[1]

deal <- function(rows, person, name) {
  set.seed(1)
  people <- sample(unique(person))
  large <- sample(c("north", "south", "west"), length(people) - 14, replace = TRUE, prob = c(0.45, 0.35, 0.2))
  site <- c(rep("island", 14), large)[match(person, people)]
  dir.create(file.path(folder, name), recursive = TRUE, showWarnings = FALSE)
  for (each in unique(site)) {
    write.csv(rows[site == each, ], file.path(folder, name, paste0(each, ".csv")), row.names = FALSE, na = "")
  }
}

breast <- transform(rotterdam, years = dtime / 365.25, hormones = ifelse(hormon == 1, "yes", "no"))
deal(breast, breast$pid, "prognosis")

# The revision's export: twelve patients' numbers of nodes were typed wrongly, and two patients have withdrawn.
corrected <- breast[-(1:2), ]
corrected$nodes[seq(100, 1200, 100)] <- corrected$nodes[seq(100, 1200, 100)] + 1
before <- do.call(rbind, lapply(Sys.glob(file.path(folder, "prognosis", "*.csv")), function(file) {
  data.frame(pid = read.csv(file)$pid, file = basename(file))
}))
dir.create(file.path(folder, "revision"), showWarnings = FALSE)
for (file in unique(before$file)) {
  own <- corrected$pid %in% before$pid[before$file == file]
  write.csv(corrected[own, ], file.path(folder, "revision", file), row.names = FALSE, na = "")
}

gammopathy <- transform(
  mgus2,
  years = ifelse(pstat == 1, ptime, futime) / 12,
  cause = ifelse(pstat == 1, "malignancy", ifelse(death == 1, "death", "censored"))
)
deal(gammopathy, gammopathy$id, "competing")

visits <- transform(pbcseq, years = day / 365.25, drug = ifelse(trt == 1, "penicillamine", "placebo"))
deal(visits, visits$id, "longitudinal")
