# Forked workers count the words of random genomes, and report through pipes.
use strict;
use warnings;
$| = 1;

my @workers;
for my $seed (1 .. 3) {
    pipe(my $reader, my $writer) or die $!;
    my $pid = fork() // die $!;
    if (!$pid) {
        close $reader;
        $writer->autoflush(1);
        srand($seed);
        for (1 .. 40) {
            my $genome = join '', map { (qw(A C G T))[rand 4] } 1 .. 25000;
            my %count;
            $count{ substr $genome, $_, 5 }++ for 0 .. length($genome) - 5;
            my ($top) = sort { $count{$b} <=> $count{$a} or $a cmp $b } keys %count;
            print $writer "$top=$count{$top}\n";
            select undef, undef, undef, 0.035;
        }
        exit $seed;
    }
    close $writer;
    push @workers, [$pid, $reader];
}
open my $table, '>', 'words.tsv' or die $!;
for my $round (1 .. 40) {
    chomp(my @words = map { scalar readline $_->[1] } @workers);
    print "round $round @words\n";
    print $table join("\t", @words), "\n";
}
for (@workers) {
    waitpid $_->[0], 0;
    print "a worker ended with ", $? >> 8, "\n";
}
close $table or die $!;
