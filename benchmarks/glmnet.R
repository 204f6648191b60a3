# Leave-one-out cross-validation over a path of six penalties on one cached embedding.
# Prints the elapsed seconds, then the scores of the fit to all rows at C = 1.
suppressMessages(library(glmnet))
table <- read.csv(commandArgs(trailingOnly = TRUE)[1])
x <- as.matrix(table[, -1])
y <- table[, 1]
n <- length(y)
penalties <- 1 / (n * c(0.003, 0.01, 0.03, 0.1, 0.3, 1))
weights <- n / (2 * ifelse(y == 1, sum(y), n - sum(y)))
invisible(glmnet(x, y, family = "binomial"))  # warm-up: exclude package loading from the timing
seconds <- system.time(fit <- cv.glmnet(
  x, y, weights = weights, family = "binomial", alpha = 0.5, lambda = penalties,
  foldid = seq_len(n), grouped = FALSE, keep = TRUE, standardize = FALSE
))[["elapsed"]]
cat(seconds, predict(fit$glmnet.fit, x)[, 6], "\n")
