# This scores alignments, writes them through gzip and reads them back, with an alarm set all the while.
use strict;
use warnings;
use List::Util qw(max);
$| = 1;
$SIG{ALRM} = sub { die "too slow\n" };
alarm 3600;
srand(3);

sub sequence { map { int rand 4 } 1 .. 400 }

open my $out, '|-', 'gzip -n > scores.gz' or die $!;
for my $pair (1 .. 40) {
    my @x = sequence();
    my @y = sequence();
    my @row = (0) x (@y + 1);
    for my $x (@x) {
        my @next = (0);
        push @next, max(0, $row[$_] + ($x == $y[$_] ? 2 : -1), $row[$_ + 1] - 1, $next[-1] - 1) for 0 .. $#y;
        @row = @next;
    }
    print $out "@row\n";
    print "pair $pair score ", max(@row), "\n";
}
close $out or die $!;
print `gzip -dc scores.gz | cksum`;
print "the alarm is still set: ", (alarm(0) > 0 ? "yes" : "no"), "\n";
