# This bootstraps the slope of a regression.
set.seed(11)
d <- data.frame(x = rnorm(300))
d$y <- 2 * d$x + rt(300, 4)
log <- file("slopes.txt", "w")
slopes <- c()
for (round in 1:40) {
  batch <- replicate(55, coef(lm(y ~ x, d[sample(300, replace = TRUE), ]))[[2]])
  writeLines(sprintf("%.12f", batch), log)
  slopes <- c(slopes, batch)
  cat(sprintf("round %d mean %.12f sd %.12f\n", round, mean(slopes), sd(slopes)))
  flush(stdout())
}
close(log)
saveRDS(slopes, "slopes.rds")
