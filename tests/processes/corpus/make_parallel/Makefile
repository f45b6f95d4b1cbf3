# Each stage simulates four samples at once, in a second make that shares the job slots.
STAGES := 1 2 3 4 5 6 7 8 9 10 11 12

.PHONY: all
.SECONDARY:
all:
	@for stage in $(STAGES); do $(MAKE) --no-print-directory stage-$$stage.txt || exit 1; done
	@cat stage-*.txt | LC_ALL=C sort | cksum

stage-%.txt: a-%.dat b-%.dat c-%.dat d-%.dat
	@cksum $^ > $@
	@echo "stage $* `cksum < $@`"

%.dat: sample
	@sleep 0.06
	@./sample $* > $@

sample: sample.c
	@$(CC) -O1 -o $@ $<
