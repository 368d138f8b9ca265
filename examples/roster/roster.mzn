int: people;
int: days;
int: shifts;
array[1..shifts] of int: needed;
array[1..people] of int: max_shifts;
array[1..people] of set of int: days_off;

% The shift that each person works on each day; 0 is a free day.
array[1..people, 1..days] of var 0..shifts: works;
var 0..days: busiest;

constraint forall(d in 1..days, s in 1..shifts)(sum(p in 1..people)(works[p, d] = s) = needed[s]);
constraint forall(p in 1..people, d in days_off[p])(works[p, d] = 0);
constraint forall(p in 1..people)(sum(d in 1..days)(works[p, d] > 0) <= min(max_shifts[p], busiest));

% Nobody works the first shift on the day after working the last one.
constraint shifts > 1 -> forall(p in 1..people, d in 2..days)(works[p, d - 1] = shifts -> works[p, d] != 1);

% This redundant constraint lets the solver prove optimality quickly.
constraint sum(p in 1..people)(min(max_shifts[p], busiest)) >= days * sum(needed);

solve minimize busiest;
