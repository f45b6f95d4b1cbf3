# Forked workers run Metropolis chains.
library(parallel)
chain <- function(seed) {
  set.seed(seed)
  x <- 0
  total <- 0
  for (i in 1:4000) {
    y <- x + rnorm(1)
    if (log(runif(1)) < (x^4 - y^4) / 4) x <- y
    total <- total + x^2
  }
  total / 4000
}
results <- NULL
for (round in 1:9) {
  moments <- unlist(mclapply(round * 10 + 1:3, chain, mc.cores = 2, mc.preschedule = round %% 2 == 0))
  results <- rbind(results, moments, deparse.level = 0)
  cat("round", round, format(moments, digits = 15), "\n")
  flush(stdout())
}
write.csv(results, "moments.csv")
